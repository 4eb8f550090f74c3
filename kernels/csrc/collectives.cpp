// Collectives between the ranks of one machine, through memory that they all map.
//
// The memory holds a Progress for each rank, and then two slots for each rank. Data goes in rounds of one slot: a rank
// fills its own, announces that, waits for the others, and reads theirs. Rounds take the two slots in turn, so one wait
// is enough: nobody can start round n + 2 before everybody has announced n + 1, and so has finished reading n.
#include <linux/futex.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>

#include "runtime.h"

namespace {

// Two cache lines, since a processor fetches them in pairs.
struct alignas(2 * CACHE_LINE) Progress {
  std::atomic<uint32_t> rounds;  // that the rank has announced; it wraps around
  std::atomic<uint32_t> sleepers;
};

// A rank that dies wakes nobody, so a sleeper looks this often whether it is still there.
constexpr int NAP_MILLISECONDS = 50;
// Of one thread's task. A decoding token is at most one task, which wakes no other thread.
constexpr int TASK_WORDS = 8192;

// Returns whether it slept the whole nap.
bool nap_while(std::atomic<uint32_t>& word, uint32_t value) {
  const timespec nap{0, NAP_MILLISECONDS * 1000000L};
  return syscall(SYS_futex, &word, FUTEX_WAIT, value, &nap, nullptr, 0) != 0 && errno == ETIMEDOUT;
}

bool has_hung_up(int socket) {
  pollfd watched{socket, POLLRDHUP, 0};
  return poll(&watched, 1, 0) > 0;
}

class Exchange {
 public:
  Exchange(Runtime* runtime, RankGroup* group) : pool_(runtime->pool), group_(*group) {}

  // Offers `words` of `source` to all ranks, or nothing if that is null. Calls read(first, offset, count) for the
  // words from `first` on, which then lie at that offset in every rank's `slot`.
  template <class Read>
  void run(const float* source, size_t words, const Read& read) {
    for (size_t first = 0; first < words && !group_.fault; first += group_.slot_words) {
      const int length = std::min<size_t>(group_.slot_words, words - first);
      round_ = progress(group_.rank).rounds + 1;
      if (source)
        in_tasks(length, [&](int offset, int count) {
          std::memcpy(slot(group_.rank) + offset, source + first + offset, count * sizeof(float));
        });
      if (meet()) in_tasks(length, [&](int offset, int count) { read(first + offset, offset, count); });
    }
  }

  float* slot(int rank) const {
    float* slots = reinterpret_cast<float*>(&progress(group_.size));
    return slots + size_t(2 * rank + round_ % 2) * group_.slot_words;
  }

 private:
  Progress& progress(int rank) const { return reinterpret_cast<Progress*>(group_.memory)[rank]; }

  template <class Body>
  void in_tasks(int words, const Body& body) const {
    pool_.for_each(ceil_div(words, TASK_WORDS), [&](int task, int) {
      body(task * TASK_WORDS, std::min(TASK_WORDS, words - task * TASK_WORDS));
    });
  }

  bool meet() const {
    Progress& own = progress(group_.rank);
    own.rounds = round_;
    if (own.sleepers > 0) syscall(SYS_futex, &own.rounds, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    for (int rank = 0; rank < group_.size; rank++) {
      group_.fault = wait_for(rank);
      if (!group_.fault) continue;
      group_.faulty_rank = rank;
      return false;
    }
    return true;
  }

  RankFault wait_for(int rank) const {
    Progress& other = progress(rank);
    const auto is_behind = [&] { return other.rounds == round_ - 1; };  // it cannot be further behind
    const auto deadline = std::chrono::steady_clock::now() + SPIN_BEFORE_SLEEP;
    for (int spins = 0; is_behind(); relax(spins))
      if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) break;
    // Naps are counted and not timed, so a job that was suspended as a whole goes on afterwards.
    for (int waited = 0; is_behind();) {
      if (waited >= group_.timeout_milliseconds) return RANK_STALLED;
      if (has_hung_up(group_.sockets[rank]) && is_behind()) return RANK_ENDED;
      other.sleepers++;
      if (nap_while(other.rounds, round_ - 1)) waited += NAP_MILLISECONDS;
      other.sleepers--;
    }
    return NO_FAULT;
  }

  ThreadPool& pool_;
  RankGroup& group_;
  uint32_t round_ = 0;
};

// Only an addition takes the words for numbers.
void deliver(const float* words, int count, float* out, bool accumulates) {
  if (accumulates) for (int i = 0; i < count; i++) out[i] += words[i];
  else std::memcpy(out, words, count * sizeof(float));
}

}  // namespace

int64_t specserve_shared_bytes(int32_t ranks, int32_t slot_words) {
  return ranks * (sizeof(Progress) + 2 * sizeof(float) * slot_words);
}

void specserve_all_reduce(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const CollectiveOp*>(arguments);
  Exchange exchange(runtime, op.group);
  exchange.run(op.x.data, size_t(*op.x.count) * op.x.width, [&](size_t first, int offset, int count) {
    float sum[TASK_WORDS];
    for (int rank = 0; rank < op.group->size; rank++) deliver(exchange.slot(rank) + offset, count, sum, rank > 0);
    deliver(sum, count, op.out.data + first, op.accumulates);
  });
}

void specserve_all_gather(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const CollectiveOp*>(arguments);
  const int width = op.x.width / op.pairs, out_width = op.out.width / op.pairs;
  Exchange exchange(runtime, op.group);
  exchange.run(op.x.data, size_t(*op.x.count) * op.x.width, [&](size_t first, int offset, int count) {
    for (int done = 0; done < count;) {
      const size_t pair = (first + done) / width;
      const int column = (first + done) % width, length = std::min(count - done, width - column);
      for (int rank = 0; rank < op.group->size; rank++) {
        const int out_column = rank * width + column, kept = std::min(length, out_width - out_column);
        if (kept <= 0) break;
        deliver(exchange.slot(rank) + offset + done, kept, op.out.data + pair * out_width + out_column, op.accumulates);
      }
      done += length;
    }
  });
}

void specserve_broadcast(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const CollectiveOp*>(arguments);
  const bool sends = op.group->rank == 0;
  Exchange exchange(runtime, op.group);
  exchange.run(sends ? op.x.data : nullptr, size_t(*op.x.count) * op.x.width, [&](size_t first, int offset, int count) {
    if (!sends) deliver(exchange.slot(0) + offset, count, op.out.data + first, false);
  });
}
