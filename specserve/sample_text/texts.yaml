# Written by a model for this project. People, places and events are invented, except where they are common knowledge.
requests:
  - Why do bridges have expansion joints, and what would happen without them?
  - Write a Python function that merges overlapping intervals, and explain its running time.
  - A tank fills in 6 hours by one pipe and in 9 by another. How long do both take together? Show your steps.
  - Tell a short story about a cartographer who finds a street that is on none of her maps.
  - Draft an email asking a supplier to explain a late delivery and to propose a new date.
  - Explique en français la différence entre la météo et le climat.
  - What led to the fall of the Western Roman Empire? Give the main schools of thought.
  - Write a SQL query that lists each customer's three largest orders, with a short explanation.
  - I have lentils, two onions, a lemon and some rice. What can I cook tonight?
  - Solve 3x^2 - 11x + 6 = 0 and check both roots.
  - Compare renting and buying a home for someone who may move within five years.
  - Pretend you are a museum guide in a room of Dutch still lifes, and begin the tour.
  - Return a JSON object that describes a library book, with its loans and its reservations.
  - How does a vaccine train the immune system?
  - 请用中文介绍一下长江对沿岸城市的影响。
  - My C program crashes when it frees a linked list. What are the usual causes?
  - Plan three days in Lisbon for a family with two small children.
  - Is it ever right to break a promise? Argue both sides.
  - Two dice are thrown. What is the chance that the sum is 8, given that at least one shows an even number?
  - Write a poem about a train station at five in the morning.
  - "Rewrite this more politely: Your report is late again and half of the numbers are wrong."
  - Explain how a hash table handles collisions, with an example in JavaScript.
  - Escribe una carta breve a un amigo que acaba de mudarse a otra ciudad.
  - What does a central bank do when inflation is high, and why does it take time to work?
  - Make a table of the planets with their distance from the sun and the length of their year.
  - I can't sleep before exams. What could I try?
  - Write a shell script that deletes log files older than thirty days and reports what it freed.
  - Prove that the square root of 2 is irrational.
  - Summarize the plot of Hamlet for someone who has never seen a play.
  - What should a tenant check before signing a lease?
  - "Translate into German: The workshop opens at nine, but the first bus only arrives at half past."
  - How do plate tectonics explain both the Andes and the Mid-Atlantic Ridge?
  - Write unit tests for a function that parses dates such as 2021-03-09.
  - A shop sells pens at $1.20 and pads at $3.50. Mara buys 14 items for $30.60. How many of each?
  - Give me ten names for a bakery, each with a slogan.
  - What is the offside rule in football, and why does it exist?
  - Explain gradient descent to a student who knows basic calculus.
  - Write a product review of a tent that leaked on its first night.
  - All florists in a town are cyclists, and no cyclist owns a van. Can a florist own a van? Explain.
  - Describe how jazz changed between 1920 and 1960.
  - Implement binary search in Rust, and point out the edge cases.
  - What are the risks of taking ibuprofen every day?
  - Turn these notes into minutes. Budget approved; Omar to hire two testers; launch moves to 12 May.
  - Why is the sea salty, while most lakes are not?
openings:
  - The Battle of Lepanto was fought on 7 October 1571 between
  - "import argparse\nimport csv\nfrom pathlib import Path\n\n\ndef"
  - Shares in European carmakers fell sharply on Tuesday after
  - "Chapter One\n\nNobody in the house had heard the boat come in, and"
  - "Abstract. We study the convergence of"
  - The common kingfisher (Alcedo atthis) is a small bird
  - "Posted by greenthumb_77: My tomato leaves keep curling and"
  - "Theorem 2.4. Let G be a finite group and"
  - Die Geschichte der Eisenbahn in Deutschland beginnt
  - The band's third album, released in March 1994, was
  - "#include <stdio.h>\n#include <stdlib.h>\n\ntypedef struct"
  - "1. Definitions. In this Agreement, the following terms"
  - The patient, a 58-year-old man, presented with
  - "Ingredients:\n- 250 g flour\n-"
  - Born in Trieste in 1887, she studied
  - "## Installation\n\nTo build the project from source,"
  - With two minutes left in the second half,
  - The storm formed off the coast of West Africa on August 21 and
  - El mercado central de la ciudad abre cada mañana
  - '"You said it would be locked," whispered'
  - "Question: A cyclist rides 18 km in 45 minutes."
  - The film received mixed reviews from critics, who
passages:
  - >-
    The Orvane Canal was a 61-kilometre waterway that joined the coal pits of the upper valley to the port of Selby
    Roads. An act of 1793 authorized it, and the engineer Thomas Ardley surveyed a line with 38 locks and one tunnel.
    Work stopped twice for lack of money, and the first boat did not pass until June 1811. Traffic peaked at 412,000
    tons in 1846, the year in which a railway opened along the opposite bank. The company cut its tolls by a third,
    then by half, and in 1872 it sold the whole undertaking to its rival, which let the summit level silt up. A roof
    fall closed the tunnel in 1909. Volunteers began to restore the lower flight in the 1970s; eleven locks now work,
    and the former toll house is a museum.
  - |
    def group_by_day(events, zone="UTC"):
        """Returns the events of each calendar day, oldest first."""
        days = defaultdict(list)
        for event in sorted(events, key=lambda item: item["time"]):
            local = datetime.fromtimestamp(event["time"], ZoneInfo(zone))
            days[local.date().isoformat()].append(event)
        return dict(days)

    class RateLimiter:
        def __init__(self, rate: float, burst: int = 10) -> None:
            self.rate, self.burst = rate, burst
            self.tokens, self.updated = float(burst), time.monotonic()

        def allow(self) -> bool:
            now = time.monotonic()
            self.tokens = min(self.burst, self.tokens + (now - self.updated) * self.rate)
            self.updated = now
            if self.tokens < 1:
                return False
            self.tokens -= 1
            return True
  - >-
    "You're early," said the ferryman, without looking up from his rope. Ilse set down the suitcase and told him that
    she had been walking since four. He nodded as if everyone did. Behind him the river moved, brown and quick, carrying
    a whole fence with the wire still on it. "Can we cross in that?" she asked. "We can start," he said. She thought of
    her sister's kitchen, the yellow lamp, the letter that she had read so often that it had come apart at the folds.
    Then she counted three coins into his hand and stepped aboard, and the boat dipped and steadied under her like an
    animal that had been asleep.
  - |
    A train covers 210 km at a steady speed. Had it gone 10 km/h faster, it would have arrived 30 minutes sooner.
    Let v be its speed. Then 210/v - 210/(v + 10) = 1/2. Multiplying by 2v(v + 10) gives 4200 = v^2 + 10v, so
    v^2 + 10v - 4200 = 0 and (v + 70)(v - 60) = 0. A speed cannot be negative, so v = 60 km/h.
    Check: 210 / 60 = 3.5 hours and 210 / 70 = 3 hours.
    More generally, if $f$ is continuous on $[a, b]$ and $F' = f$, then $\int_a^b f(x)\,dx = F(b) - F(a)$. For example,
    $\int_0^2 (3x^2 + 1)\,dx = 8 + 2 = 10$.
  - >-
    Enzymes speed up reactions by lowering their activation energy, and they are not used up in doing so. The substrate
    binds to a pocket, the active site, whose shape and charge favour the transition state. At low concentrations the
    rate rises almost in proportion to the substrate; at high ones every site is occupied, and the rate levels off.
    A competitive inhibitor resembles the substrate and can be outnumbered by it, whereas one that binds elsewhere
    lowers the maximum rate itself. Most human enzymes work best near 37 °C. Heat breaks the weak bonds that hold the
    protein's fold, which is why a high fever is dangerous and why an egg white does not turn clear again as it cools.
  - >-
    The regional water company said on Thursday that bills would rise by 6.5% from April, adding about $31 a year for
    the average household. Its chief executive, Dana Okoro, blamed the price of electricity and a programme to replace
    900 miles of iron mains. "Nobody welcomes this, but putting it off would cost more," she told reporters. Consumer
    groups called on the regulator to step in, noting that the company paid $48 million in dividends last year and
    missed its target for leaks. A decision is expected by the end of February. The shares closed 1.2% higher.
  - |
    Le marché ouvre à sept heures, et les pêcheurs y vendent ce qu'ils ont pris dans la nuit. En hiver, il y a moins de monde.
    Wer mit dem Zug nach Süden fährt, sollte früh buchen, denn die Plätze am Fenster sind schnell vergeben.
    La biblioteca estará cerrada el lunes por obras, pero los libros se pueden devolver en el buzón de la entrada.
    今天下午可能会下雨，出门的时候请带上雨伞。会议改到明天上午十点举行。
    Завтра утром мы поедем за город, если погода не испортится.
  - |
    ## Restoring a backup

    1. Stop the service: `sudo systemctl stop ledger`.
    2. Check the archive with `sha256sum -c backup.sha256`. **Do not go on** if this fails.
    3. Unpack it into `/var/lib/ledger`, and start the service again.

    | Setting | Default | Meaning |
    |---|---|---|
    | `keep_days` | 14 | Older archives are deleted |
    | `compress` | true | Uses zstd at level 3 |

    ```json
    {"status": "ok", "restored": 18234, "skipped": [], "finished_at": "2022-11-03T08:15:42Z"}
    ```
    SELECT account_id, SUM(amount) AS total FROM entries WHERE posted >= '2022-01-01' GROUP BY account_id ORDER BY total DESC;
  - >-
    Thanks for getting in touch, and I'm sorry that the kettle arrived damaged. You have two options. We can send a
    replacement, which should reach you in three to five working days, or we can refund the full price to your card.
    Either way, there's no need to return the broken one. If it helps, here are a few things to try first: make sure
    the lid clicks shut, check that the base is dry, and plug it into another socket. Please reply with your order
    number and a photo, and let me know which you'd prefer. Is there anything else I can help you with today?
  - >-
    It is tempting to think that a rule is fair if everyone has agreed to it. But people agree for many reasons, among
    them fear, ignorance and the lack of anything better, and a bargain struck under such conditions shows only who was
    stronger. Some philosophers therefore ask what people would accept if they did not know their own place in society.
    Others reply that a contract which nobody signed binds nobody. The law takes a middle course: a party shall not be
    held to a term that was obtained by fraud or duress, nor, subject to section 12(3), to one that is manifestly
    unreasonable.
held_out:
  - >-
    The island of Marrow lies nine miles off the northern coast and has been inhabited, with one interruption, since the
    Bronze Age. Its people lived by fishing and by keeping a small, dark breed of sheep that grazes on seaweed. In 1851
    the census counted 340 residents, but the herring moved away in the following decades, and many families left for
    Canada. The last eleven islanders were taken off in the autumn of 1934, after a winter in which no boat could land
    for seven weeks. For the next forty years the only visitors were lighthouse keepers and students of birds. A
    research station opened in 1976, and its staff repaired several of the stone houses for their own use. Today about
    sixty people live there all year. Electricity comes from two wind turbines and a diesel generator, and a ferry calls
    three times a week when the weather allows. The school, which reopened in 1998, has one teacher and eight pupils.
    The cliffs on the western side rise to 140 metres and hold one of the largest colonies of puffins in the country.
    Visitors are asked to keep to the marked paths between April and August, because the burrows collapse easily
    underfoot. There is no hotel, but the old coastguard station has been turned into a hostel with twelve beds, and the
    shop sells bread, tinned food and knitted hats.
  - |
    Here is a simple way to count the words in a file and print the ten most common ones.

    ```python
    import re
    import sys
    from collections import Counter


    def count_words(path):
        with open(path, encoding="utf-8") as file:
            words = re.findall(r"[a-z']+", file.read().lower())
        return Counter(words)


    if __name__ == "__main__":
        for word, count in count_words(sys.argv[1]).most_common(10):
            print(f"{word:<15} {count}")
    ```

    The function reads the whole file, converts it to lower case, and finds every run of letters. `Counter` then does
    the counting for you. If the file is very large, read it line by line and call `update` on the counter, so that
    only one line is in memory at a time. You may also want to leave out very common words such as "the" and "and",
    which you can do by keeping them in a set and skipping any word that is in it. Finally, note that the pattern only
    matches English letters, so words with accents will be split in two.
  - |
    A school is planning a trip for 138 pupils and 12 teachers. Each bus has 42 seats and costs $280 for the day.
    Tickets to the museum cost $6 for a pupil, and teachers go free. How much should each pupil pay?

    First, find the number of travellers: 138 + 12 = 150. Three buses have 3 x 42 = 126 seats, which is not enough, so
    the school needs 4 buses. They cost 4 x 280 = $1,120. Next, the tickets cost 138 x 6 = $828. The total is therefore
    1,120 + 828 = $1,948. Dividing by the number of pupils gives 1,948 / 138, which is about $14.12. If the school asks
    for $15 from each pupil, it collects $2,070 and has $122 left over for emergencies.

    A common mistake is to round the number of buses down, or to forget that the teachers need seats too. It is always
    worth reading the question again at the end, to see whether the answer makes sense.
  - >-
    My grandfather repaired clocks, and he did not believe in hurrying. When a customer came in with something that had
    stopped, he would set it on the counter and ask where it usually stood, who wound it, and whether anyone had moved
    the furniture lately. Only then would he open the case. "Most of them aren't broken," he told me once. "They're just
    standing crooked." I was ten that summer, and I had been sent to stay with him because my mother was in hospital.
    He never mentioned it. Instead he gave me a tray of brass wheels to sort by size, and when I had finished he mixed
    them up and asked me to do it again with my eyes shut. In the evenings we ate on the back step and listened to the
    shop through the open door, forty clocks striking nine, none of them quite together. I asked him why he didn't set
    them all to the same time. He thought about it for so long that I supposed he hadn't heard. "Then I wouldn't know
    which one was ill," he said at last. The telephone rang on the last day of August, and I watched him walk towards
    it, wiping his hands on his apron, no faster than he walked anywhere else. Then he turned round and smiled at me.
