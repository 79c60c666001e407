#include "adapters.h"

#include <algorithm>

namespace tokenmill {
namespace {

struct RescaledRow {
  const LowRank* update;
  float* out;
};

void rescale(Workspace& workspace, std::span<const RescaledRow> rows) {
  if (rows.empty()) return;
  workspace.pool.run(int(rows.size()), [&](int task) {
    const auto [update, out] = rows[task];
    for (size_t i = 0; i < update->gains.size(); ++i) {
      out[i] = out[i] * update->gains[i] + update->shifts[i];
    }
  });
}

}  // namespace

void AdaptedRows::add(const Adapter& adapter, int first_row, int count) {
  if (count == 0) return;
  auto group = std::ranges::find(groups_, &adapter, &Group::adapter);
  if (group == groups_.end()) group = groups_.insert(group, {&adapter, {}});
  for (int i = 0; i < count; ++i) group->rows.push_back(first_row + i);
}

void AdaptedRows::apply(const Kernels& kernels, Workspace& workspace, size_t first_site,
                        std::span<const Projection> products) {
  std::vector<Projection> shrinks;
  std::vector<Update> updates;
  std::vector<RescaledRow> rescaled;
  size_t floats = 0;
  for (const auto& [adapter, rows] : groups_) {
    for (size_t i = 0; i < products.size(); ++i) {
      const std::optional<LowRank>& update = adapter->sites[first_site + i];
      if (!update) continue;
      const int rank = update->lora_b.rank;
      const Rows reduced{nullptr, int(rows.size()), rank, round_up(rank, kPanel)};
      shrinks.push_back({update->lora_a, nullptr, products[i].x, reduced, rows.data()});
      updates.push_back({update->lora_b, reduced, products[i].out, rows.data()});
      floats += rows.size() * reduced.stride;
      if (update->gains.empty()) continue;
      for (const int row : rows) rescaled.push_back({&*update, products[i].out[row]});
    }
  }
  if (updates.empty()) return;
  scratch_.resize(std::max(scratch_.size(), floats));
  float* free = scratch_.data();
  for (size_t i = 0; i < updates.size(); ++i) {
    updates[i].x.data = shrinks[i].out.data = free;
    free = updates[i].x[updates[i].x.count];
  }
  kernels.linear(workspace, shrinks);
  rescale(workspace, rescaled);
  kernels.expand(workspace, updates);
}

void AdaptedRows::apply_to_embeddings(const Kernels& kernels, Workspace& workspace, size_t site,
                                      std::span<const int> tokens, Rows out) {
  for (const auto& [adapter, rows] : groups_) {
    const std::optional<LowRank>& update = adapter->sites[site];
    if (!update) continue;
    std::vector<int> chosen;
    std::vector<RescaledRow> rescaled;
    for (const int row : rows) {
      chosen.push_back(tokens[row]);
      if (!update->gains.empty()) rescaled.push_back({&*update, out[row]});
    }
    const int rank = update->lora_b.rank, stride = round_up(rank, kGroup);
    scratch_.resize(std::max(scratch_.size(), rows.size() * stride));
    const Rows reduced{scratch_.data(), int(rows.size()), rank, stride};
    kernels.embed(workspace, update->lora_a, chosen.data(), reduced);
    rescale(workspace, rescaled);
    const Update lora_update{update->lora_b, reduced, out, rows.data()};
    kernels.expand(workspace, {&lora_update, 1});
  }
}

}  // namespace tokenmill
