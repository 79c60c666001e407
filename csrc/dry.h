// Computes the penalties of DRY ("don't repeat yourself") sampling, for any backend to apply.
#pragma once

#include <map>
#include <span>
#include <utility>
#include <vector>

namespace tokenmill {

// Holds the token sequences that a repeat cannot reach across. Each is a head token and a tail.
class SequenceBreakers {
 public:
  void add(std::span<const int> tail, std::span<const int> heads);

  // Returns whether the token is a breaker by itself.
  bool contains(int token) const;

  // Counts the tokens after the breaker that starts last, or all of them if there is none.
  int tokens_after_last(std::span<const int> tokens) const;

 private:
  // A trie of the tails, since thousands of heads may share one.
  struct Node {
    std::map<int, int> children;
    std::vector<int> heads;  // sorted
  };
  std::vector<Node> nodes_{1};
};

struct Dry {
  float multiplier, base;
  int allowed_length;
};

// Returns the penalty of each token that would extend a repeat, in time linear in the window.
std::vector<std::pair<int, float>> dry_penalties(std::span<const int> window,
                                                 const SequenceBreakers& breakers, Dry dry);

}  // namespace tokenmill
