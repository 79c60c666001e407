#include "dry.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace tokenmill {
namespace {

// A penalty stays finite, so that a grammar's only token can still be sampled.
constexpr double kMaxGrowth = 1e30;

// For each shift, counts the last tokens that equal those so many places before them. This is the
// Z-function of the reversed tokens.
std::vector<int> match_lengths(std::span<const int> tokens) {
  const int count = int(tokens.size());
  const auto reversed = tokens.rbegin();
  std::vector<int> lengths(count);
  int start = 0, end = 0;  // of the match that reaches furthest
  for (int shift = 1; shift < count; ++shift) {
    int length = shift < end ? std::min(lengths[shift - start], end - shift) : 0;
    while (shift + length < count && reversed[length] == reversed[shift + length]) ++length;
    lengths[shift] = length;
    if (shift + length > end) {
      start = shift;
      end = shift + length;
    }
  }
  return lengths;
}

}  // namespace

void SequenceBreakers::add(std::span<const int> tail, std::span<const int> heads) {
  int node = 0;
  for (int token : tail) {
    const auto [child, is_new] = nodes_[node].children.try_emplace(token, int(nodes_.size()));
    node = child->second;
    if (is_new) nodes_.emplace_back();
  }
  std::vector<int>& known = nodes_[node].heads;
  known.insert(known.end(), heads.begin(), heads.end());
  std::ranges::sort(known);
}

bool SequenceBreakers::contains(int token) const {
  return std::ranges::binary_search(nodes_[0].heads, token);
}

int SequenceBreakers::tokens_after_last(std::span<const int> tokens) const {
  const int count = int(tokens.size());
  for (int head = count - 1; head >= 0; --head) {
    int end = 0;  // of the longest breaker with this head
    const Node* node = &nodes_[0];
    for (int next = head + 1;; ++next) {
      if (std::ranges::binary_search(node->heads, tokens[head])) end = next;
      const auto child = next < count ? node->children.find(tokens[next]) : node->children.end();
      if (child == node->children.end()) break;
      node = &nodes_[child->second];
    }
    if (end > 0) return count - end;
  }
  return count;
}

std::vector<std::pair<int, float>> dry_penalties(std::span<const int> window,
                                                 const SequenceBreakers& breakers, Dry dry) {
  const int count = int(window.size()), limit = breakers.tokens_after_last(window);
  if (limit < dry.allowed_length) return {};
  const std::vector<int> lengths = match_lengths(window);
  std::unordered_map<int, int> longest;  // by the token that followed the match
  for (int shift = 1; shift < count; ++shift) {
    if (lengths[shift] < dry.allowed_length) continue;
    int& length = longest[window[count - shift]];
    length = std::max(length, std::min(lengths[shift], limit));
  }
  std::vector<std::pair<int, float>> penalties;
  for (const auto& [token, length] : longest) {
    if (breakers.contains(token)) continue;
    const double growth = std::pow(double(dry.base), length - dry.allowed_length);
    penalties.emplace_back(token, float(dry.multiplier * std::min(growth, kMaxGrowth)));
  }
  return penalties;
}

}  // namespace tokenmill
