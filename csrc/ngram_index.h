// Finds what followed a run of tokens wherever a text had it before, in constant time.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace tokenmill {

// Describes the token that most of the matches went on with.
struct Continuation {
  int token;
  int length;    // of its longest match
  int position;  // of the token after that match in the text, or -1 if that is in the history
  int count;     // of its matches that are at least half as long
  float share;   // of all the matches' weight
};

// Holds a text, in which a negative token parts one passage from the next.
class NgramIndex {
 public:
  int size() const { return int(tokens_.size()); }
  void extend(std::span<const int> tokens);
  void drop_first(int count);

  // Looks up the text's end, with `draft` after it, in the text itself and in a history.
  std::optional<Continuation> continuation(std::span<const int> draft,
                                           const NgramIndex& history) const;

 private:
  static constexpr std::array kOrders = {1, 2, 4, 12};
  using Links = std::array<int, kOrders.size()>;  // a position for each order, or 0 for none

  struct Match {
    int token, length, position;
    float weight;
  };

  size_t bucket(const int* end, int order) const;
  void link(int position);
  void rebuild();
  void find(std::span<const int> suffix, bool is_history, std::vector<Match>& matches) const;

  std::vector<int> tokens_;
  // Positions are chained, latest first, by the hash of the n-gram that stands before them.
  std::vector<Links> latest_{1}, earlier_;
};

}  // namespace tokenmill
