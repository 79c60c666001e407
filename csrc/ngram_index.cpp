#include "ngram_index.h"

#include <algorithm>
#include <bit>
#include <tuple>

namespace tokenmill {
namespace {

constexpr int kLongestMatch = 32;
constexpr int kMatchesPerOrder = 24;
// A match votes with the square of its length, but less if it is old or in another answer.
constexpr float kAgeing = 0.1f, kHistoryWeight = 0.5f;

}  // namespace

size_t NgramIndex::bucket(const int* end, int order) const {
  uint64_t hash = 0;
  for (int i = order; i > 0; --i) hash = (hash ^ uint32_t(end[-i])) * 0x9e3779b97f4a7c15 + 1;
  return hash >> 32 & (latest_.size() - 1);
}

void NgramIndex::link(int position) {
  Links& earlier = earlier_.emplace_back();
  for (size_t i = 0; i < kOrders.size() && kOrders[i] <= position; ++i) {
    int& latest = latest_[bucket(&tokens_[position], kOrders[i])][i];
    earlier[i] = latest;
    latest = position;
  }
}

void NgramIndex::rebuild() {
  latest_ = std::vector<Links>(std::bit_ceil(tokens_.size()));
  earlier_ = std::vector<Links>();
  earlier_.reserve(latest_.size());
  for (int position = 0; position < size(); ++position) link(position);
}

void NgramIndex::extend(std::span<const int> tokens) {
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  if (tokens_.size() > latest_.size()) return rebuild();
  while (int(earlier_.size()) < size()) link(int(earlier_.size()));
}

void NgramIndex::drop_first(int count) {
  tokens_ = std::vector<int>(tokens_.begin() + std::clamp(count, 0, size()), tokens_.end());
  rebuild();
}

void NgramIndex::find(std::span<const int> suffix, bool is_history,
                      std::vector<Match>& matches) const {
  const int* const end = suffix.data() + suffix.size();
  for (size_t i = 0; i < kOrders.size() && size_t(kOrders[i]) <= suffix.size(); ++i) {
    const int next_order = i + 1 < kOrders.size() ? kOrders[i + 1] : kLongestMatch + 1;
    int position = latest_[bucket(end, kOrders[i])][i];
    for (int rank = 0; position && rank < kMatchesPerOrder; ++rank) {
      const int limit = std::min({position, int(suffix.size()), next_order});
      int length = 0;
      while (length < limit && tokens_[position - 1 - length] == end[-1 - length]) ++length;
      // A match counts in the chain of the highest order that it reaches.
      if (length >= kOrders[i] && length < next_order && tokens_[position] >= 0) {
        const float weight =
            length * length * (is_history ? kHistoryWeight : 1) / (1 + kAgeing * rank);
        matches.push_back({tokens_[position], length, is_history ? -1 : position, weight});
      }
      position = earlier_[position][i];
    }
  }
}

std::optional<Continuation> NgramIndex::continuation(std::span<const int> draft,
                                                     const NgramIndex& history) const {
  std::vector<int> text(tokens_.end() - std::min(size(), kLongestMatch), tokens_.end());
  text.insert(text.end(), draft.begin(), draft.end());
  const auto suffix = std::span(text).last(std::min<size_t>(text.size(), kLongestMatch));
  std::vector<Match> matches;
  matches.reserve(2 * kOrders.size() * kMatchesPerOrder);
  find(suffix, false, matches);
  history.find(suffix, true, matches);

  std::ranges::sort(matches, [](const Match& a, const Match& b) {
    return std::tie(a.token, a.length, a.position) > std::tie(b.token, b.length, b.position);
  });
  std::optional<Continuation> best;
  float total = 0;
  for (auto match = matches.begin(); match != matches.end();) {
    Continuation votes{match->token, match->length, match->position, 0, 0};
    for (; match != matches.end() && match->token == votes.token; ++match) {
      votes.count += 2 * match->length >= votes.length;
      votes.share += match->weight;
    }
    total += votes.share;
    if (!best || votes.share > best->share) best = votes;
  }
  if (best) best->share /= total;
  return best;
}

}  // namespace tokenmill
