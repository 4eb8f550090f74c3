# Text for the gate's guards. None of it is used for calibration. Changing it changes every KL that the gate reports.
# Any leading part of the prompts has all kinds in it, since small presets take only the first few.
prompts:
  - A tank holds 240 litres and drains at 15 litres a minute. How long until a quarter is left?
  - Write a Python function that returns the second largest value in a list.
  - Why does bread go stale faster in the refrigerator?
  - Write a two-line note telling a neighbour that their parcel is at my flat.
  - 'Translate into French: "The last train leaves at eleven, so do not be late."'
  - Name three differences between a comet and an asteroid.
  - 'Fix the grammar: "Each of the players have brought their own boots, but nobody brung a ball."'
  - Give me a JSON object for a book, with its title, author, year and a list of two genres.
  - What is 17% of 350? Show the steps briefly.
  - Write an SQL query that counts the orders of each customer in a table named orders.
  - In two sentences, what caused the Dust Bowl?
  - Write a four-line poem about a lighthouse in fog.
  - Anna is taller than Ben, and Ben is taller than Chloe. Dev is shorter than Chloe. Who is second shortest?
  - My laptop's fan is loud even when it is idle. What should I check first?
  - Explain compound interest to a twelve-year-old in a few sentences.
  - 'Is this review positive or negative, and why? "The soup came cold, but the waiter could not have been kinder."'
  - Solve 3x + 7 = 2x - 5 and check the result.
  - What does the shell command `grep -rl TODO src | wc -l` print?
  - How do vaccines teach the body to fight an infection? Keep it short.
  - Suggest three names for a bakery that only opens at night.
  - 'Translate into Spanish: "We planted tomatoes in April, and the frost took them."'
  - What is the difference between weather and climate?
  - 'Make this more polite: "Send me the report now, it is already late."'
  - List the first five prime numbers above 20 as a comma-separated line.
  - A recipe for four people needs 300 grams of rice. How much do I need for seven?
  - Write a JavaScript function that tells whether a string is a palindrome.
  - Who were the Phoenicians, and what are they remembered for?
  - Begin a story about a night porter who finds a key that fits no room. One paragraph.
  - If all glimps are florps and no florp can swim, can a glimp swim? Explain.
  - I have eggs, spinach and a lemon. What can I cook in ten minutes?
  - What is the difference between a process and a thread?
  - 'Summarize in one sentence: "The council met for five hours, heard forty speakers, and put off the vote on the bridge until spring."'
  - Two dice are thrown. What is the chance that they sum to nine?
  - Write a regular expression for a date such as 2031-04-09, and explain it.
  - Why is the sea salty when rivers are not?
  - Write a one-sentence apology for missing a colleague's farewell lunch.
  - 'Translate into German: "Could you tell me where the nearest pharmacy is?"'
  - What does a central bank do when inflation is high, and why?
  - 'Extract the names and dates: "Ines Duarte joined on 3 May 2019 and handed over to Kofi Mensah on 1 June 2024."'
  - Make a small table of three planets and their number of moons.
  - A rectangle has a perimeter of 36 and is twice as long as it is wide. What is its area?
  - Why does `0.1 + 0.2 == 0.3` give False in Python?
  - What is a sonnet? Give its usual structure.
  - Describe the smell of a hardware shop in three sentences.
  - A clock shows 3:15. What is the angle between its hands?
  - Give me three tips for sleeping on a long flight.
  - What is the difference between a virus and a bacterium?
  - Write a git commit message for a change that retries failed uploads three times.
passages:
  - >-
    The harbour was dredged twice in the nineteenth century, and both times the sand came back within a decade. The
    engineers blamed the river, the fishermen blamed the engineers, and the town paid for a third survey. That one
    found the cause a mile up the coast, where a new sea wall had turned the current inward. Taking the wall down would
    have flooded the railway, so the harbour was left to the small boats that could cross the bar at high water. The
    coal trade moved to the next estuary, the warehouses became flats, and the sandbank is now a reserve for terns.
  - >-
    A battery stores energy by keeping two materials apart that would like to react. Ions may pass between them through
    the electrolyte, but electrons may not, so they have to go the long way round, through the circuit, where they can
    be put to work. Charging drives the same reaction backwards. Each cycle leaves a little of the material in a form
    that no longer takes part, and heat speeds this up, which is why a phone that is left on a dashboard in summer
    loses capacity faster than one that is kept in a pocket.
  - |-
    def merge_intervals(intervals):
        """Return the smallest list of intervals that covers the same points."""
        merged = []
        for start, end in sorted(intervals):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        return merged


    assert merge_intervals([(5, 7), (1, 3), (2, 4)]) == [[1, 4], [5, 7]]
    assert merge_intervals([]) == []
  - >-
    A school orders 18 boxes of pencils with 24 pencils in each, which makes 18 * 24 = 432 pencils. It keeps 72 in
    reserve, so 432 - 72 = 360 are handed out. There are 12 classes, and each gets 360 / 12 = 30 pencils. A box costs
    $4.50, so the order costs 18 * 4.50 = $81. With a discount of 10%, the school saves $8.10 and pays 81 - 8.10 =
    $72.90. That is a little under 17 cents for each pencil.
  - |-
    "You said you would be back by six," Marta said, without looking up from the crossword.
    "I said about six."
    "It is ten past nine."
    He hung his coat on the wrong hook, noticed, and moved it. "The bus broke down outside the brewery. We all had to get off and stand in the rain, and then the next one came and it was full."
    "And your phone?"
    "Is on the kitchen table, I think."
    She pointed with the pen. It was on the kitchen table, under the letter that neither of them had opened.
  - >-
    The tenant shall keep the premises in good repair, fair wear and tear excepted, and shall give the landlord written
    notice of any defect within fourteen days of becoming aware of it. The landlord may enter at a reasonable hour, on
    two days' notice, to inspect the premises or to carry out repairs. Either party may end this agreement by giving
    the other not less than two months' notice in writing. The deposit shall be returned within thirty days of the end
    of the tenancy, less any rent that remains unpaid.
  - >-
    Le marché ouvre à sept heures, mais les meilleurs fromages sont déjà vendus avant huit heures. Ma grand-mère y
    allait tous les samedis avec le même panier, et elle connaissait chaque marchand par son prénom. Am Nachmittag
    begann es zu schneien, und der Zug blieb zwei Stunden vor dem Bahnhof stehen. Niemand beschwerte sich, denn der
    Schaffner verteilte heißen Tee. Cuando por fin llegamos al pueblo, todas las tiendas estaban cerradas y solo había
    luz en la cocina del hotel.
  - >-
    Shares in the country's largest grocer fell 6 percent on Thursday after it warned that profits for the year would
    be lower than expected. The company said that shoppers were buying fewer items on each visit and switching to
    cheaper brands, while its own costs for wages and transport had continued to rise. It plans to close 40 of its
    smaller stores by next March, and said that most of the staff would be offered jobs nearby. Analysts had expected
    sales to grow by about 3 percent, but they were almost unchanged from a year earlier.
