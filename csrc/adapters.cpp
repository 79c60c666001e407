#include "adapters.h"

#include <algorithm>

namespace tokenmill {

void AdaptedRows::add(const Adapter& adapter, int first_row, int count) {
  if (count == 0) return;
  auto group = std::ranges::find(groups_, &adapter, &Group::adapter);
  if (group == groups_.end()) group = groups_.insert(group, {&adapter, {}});
  for (int i = 0; i < count; ++i) group->rows.push_back(first_row + i);
}

void AdaptedRows::apply(const Kernels& kernels, Workspace& workspace, size_t first_site,
                        std::span<const Projection> products) {
  std::vector<Projection> reductions;
  std::vector<Update> updates;
  size_t floats = 0;
  for (const auto& [adapter, rows] : groups_) {
    for (size_t i = 0; i < products.size(); ++i) {
      const std::optional<LowRank>& own = adapter->sites[first_site + i];
      if (!own) continue;
      const int rank = own->expansion.rank;
      const Rows reduced{nullptr, int(rows.size()), rank, round_up(rank, kPanel)};
      reductions.push_back({own->reduction, nullptr, products[i].x, reduced, rows.data()});
      updates.push_back({own->expansion, reduced, products[i].out, rows.data()});
      floats += rows.size() * reduced.stride;
    }
  }
  if (updates.empty()) return;
  room_.resize(std::max(room_.size(), floats));
  float* free = room_.data();
  for (size_t i = 0; i < updates.size(); ++i) {
    updates[i].x.data = reductions[i].out.data = free;
    free = updates[i].x[updates[i].x.count];
  }
  kernels.linear(workspace, reductions);
  kernels.expand(workspace, updates);
}

}  // namespace tokenmill
