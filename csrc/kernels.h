// What the kernels work on, and the table through which one tier's kernels are called.
// Kernels trust these views: Program checks every shape and index before it calls them.
#pragma once

#include <span>

#include "formats.h"
#include "workspace.h"

namespace tokenmill {

// Activations. The stride is a multiple of kGroup, and what lies past `width` is undefined.
struct Rows {
  float* data;
  int count, width, stride;

  float* operator[](int row) const { return data + size_t(row) * stride; }
};

struct Matrix {
  const uint8_t* data;
  Format format;
  int outputs, inputs;

  int panels() const { return ceil_div(outputs, kPanel); }
  size_t panel_bytes() const { return layout_of(format).panel_bytes(inputs); }
  size_t bytes() const { return panels() * panel_bytes(); }
  const uint8_t* panel(int index) const { return data + index * panel_bytes(); }
};

struct Projection {
  Matrix matrix;
  const float* bias;  // padded to whole panels, or null
  Rows out;
};

// One layer's part of the pool.
struct KvLayer {
  uint8_t* data;
  size_t block_stride;
  int blocks;
  KvType type;
  int heads, head_dim;

  size_t half_bytes() const { return kv_half_bytes(type, head_dim); }
  uint8_t* keys(int block, int head) const {
    return data + block * block_stride + 2 * head * half_bytes();
  }
};

// Consecutive tokens of one sequence within a step.
struct Span {
  int first_row, count, first_position;
  const int* blocks;
};

struct Kernels {
  // Packs a row-major matrix into `to`: as it is, or from floats to q8_0, q4_k or q5_k. For the
  // last two, `importance` weighs each input's rounding errors. It is padded to whole groups.
  void (*pack)(Workspace&, const uint8_t* from, Format source, const float* importance,
               const Matrix& shape, uint8_t* to);
  void (*embed)(Workspace&, const Matrix& table, const int* tokens, Rows out);
  // All the projections have the same format.
  void (*linear)(Workspace&, Rows x, std::span<const Projection>);
  void (*rms_norm)(Workspace&, Rows x, const float* weight, float epsilon, Rows out);
  void (*add)(Workspace&, Rows a, Rows b, Rows out);
  void (*silu_gate)(Workspace&, Rows gate, Rows up, Rows out);
  // A row of `angles` holds the cosines and then the sines.
  void (*rotate)(Workspace&, Rows x, Rows angles, int head_dim, Rows out);
  void (*store_kv)(Workspace&, Rows keys, Rows values, std::span<const Span>, const KvLayer&);
  void (*attend)(Workspace&, Rows queries, std::span<const Span>, const KvLayer&, float scale,
                 Rows out);
  // NaN if any value is.
  float (*maximum)(const float* values, int count);
  // Writes exp((value - peak) * scale), padded to a multiple of kGroup, and returns the sum.
  double (*exponentiate)(const float* values, int count, float peak, float scale, float* out);
  // Reads memory as fast as we know how, to measure the machine. Returns a sum of what it read.
  uint32_t (*read_memory)(Workspace&, const uint8_t* data, size_t bytes);
};

}  // namespace tokenmill
