// Declares the views that kernels work on, and the table of one tier's kernels.
// Kernels trust these views: Program checks every shape and index before it calls them.
#pragma once

#include <span>
#include <vector>

#include "formats.h"
#include "workspace.h"

namespace tokenmill {

// Views activations. What lies past `width` is undefined, and a group's worth of it may be read.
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
  Rows x, out;
  const int* picks = nullptr;  // which row of x each row of out comes from, or null for the same
};

// Holds a LoRA update's B matrix as [group of outputs][rank][output], for an even rank. A word is
// an f32 or, where they are narrow, the bf16s of two neighbouring ranks.
struct LoraB {
  const uint32_t* words;
  int rank;
  bool is_narrow;
};

// Row i of x, multiplied by B, is added to row picks[i] of out.
struct Update {
  LoraB weights;
  Rows x, out;
  const int* picks;
};

// Each `width` values of a row are normalized separately. The vectors repeat along the row after
// `period` values, which is a multiple of the width. They are padded by a group.
struct Norm {
  int width, period;
  float epsilon;
  bool centered;
  const float *weight, *bias;  // the bias may be null
};

enum class Function {
  silu,
  gelu_tanh,
  gelu,
  relu,
  relu2,
  signed_sqrt,
  sigmoid,
  clamped_silu,
  soft_cap,
  clamp,
  scale
};

struct Activation {
  Function function;
  float factor, limit;
};

// Views one layer's part of the KV pool.
struct KvLayer {
  uint8_t* data;
  size_t block_stride;
  int blocks;
  KvType type;
  int heads, head_dim;
  int table = 0;           // which of a chunk's block tables it follows
  int window = 0;          // the sliding window, counting the current token; 0 for none
  int latent_dim = 0;      // in a latent cache, the values' size
  int max_ahead = 0;       // how many later tokens a token sees at most, before a `visible_end`
  int compress_ratio = 0;  // in an indexer's cache, how many tokens a key stands for

  int value_dim() const { return latent_dim ? latent_dim : head_dim; }
  int first_visible(int position) const {
    return window && position >= window ? position - window + 1 : 0;
  }
  int last_visible(int position, int visible_end) const {
    return position + std::clamp(visible_end - 1 - position, 0, max_ahead);
  }
  size_t half_bytes() const { return kv_half_bytes(type, head_dim); }
  size_t head_bytes() const {
    return compress_ratio ? half_bytes() / compress_ratio : (latent_dim ? 1 : 2) * half_bytes();
  }
  uint8_t* keys(int block, int head) const {
    return data + block * block_stride + head * head_bytes();
  }
};

struct Scoring {
  float scale;
  float cap;           // the soft cap on scores, or 0 for none
  const float* sinks;  // for each query head, a score with no value; or null
};

// Views one layer's part of the pool of states.
struct StateLayer {
  uint8_t* data;
  size_t slot_stride;
  int slots;
  size_t floats;

  float* slot(int index) const { return reinterpret_cast<float*>(data + index * slot_stride); }
};

struct Convolution {
  Rows weights;       // a row for each tap, the oldest first
  const float* bias;  // padded as a row is
  int dilation;
  bool applies_silu;

  int history() const { return (weights.count - 1) * dilation; }
};

struct RecurrentHeads {
  int key_heads, key_dim, value_heads, value_dim;
  bool tiled;  // value head h reads key head h % key_heads, not h / (value_heads / key_heads)

  int key_width() const { return key_heads * key_dim; }
  int channels() const { return 2 * key_width() + value_heads * value_dim; }
  int strips() const { return ceil_div(value_dim, kStrip); }
  size_t strip_floats() const { return size_t(key_dim) * kStrip; }
  size_t state_floats() const { return value_heads * strips() * strip_floats(); }
};

struct Recurrence {
  RecurrentHeads heads;
  const float *decay_rate, *dt_bias, *skip;  // for each value head; only Mamba has a skip
  float min_dt, max_dt;
};

// The recurrent state after this many of a sequence's tokens is in this slot.
struct StateMark {
  int position, slot;
};

// Describes consecutive tokens of one sequence within a step.
struct Span {
  int first_row, count, first_position;
  const std::vector<int>* tables;
  int source;  // the slot with the state before these tokens, or -1 at the sequence's start
  std::span<const StateMark> saves;  // in order, and the last is at the span's end
  int visible_end = 0;               // tokens see all keys before this, even later ones
  // In sparse attention, a token's context is these groups of tokens, and its position counts
  // those.
  const int* groups = nullptr;
  int group_size = 0;
};

struct Kernels {
  // Packs a row-major matrix into `to`: as it is, or from floats to q8_0, q4_k or q5_k. For the
  // last two, `importance` weighs each input's rounding errors. It is padded to whole groups.
  void (*pack)(Workspace&, const uint8_t* from, Format source, const float* importance,
               const Matrix& shape, uint8_t* to);
  void (*embed)(Workspace&, const Matrix& table, const int* tokens, Rows out);
  // Adjacent projections with the same input share the work of preparing it.
  void (*linear)(Workspace&, std::span<const Projection>);
  void (*expand)(Workspace&, std::span<const Update>);
  void (*normalize)(Workspace&, Rows x, const Norm&, Rows out);
  void (*add)(Workspace&, Rows a, Rows b, float b_scale, Rows out);
  // Writes the function of x, multiplied by any `times`. A narrower x has a column for each head.
  void (*activate)(Workspace&, Rows x, Activation, const Rows* times, Rows out);
  // A row of `angles` holds the cosines and then the sines.
  void (*rotate)(Workspace&, Rows x, Rows angles, int head_dim, Rows out);
  void (*store_kv)(Workspace&, Rows keys, Rows values, std::span<const Span>, const KvLayer&);
  void (*attend)(Workspace&, Rows queries, std::span<const Span>, const KvLayer&, Scoring,
                 Rows out);
  // For each span, which is one token with over `top_k` complete groups before it, writes the best
  // of those in order, and then the incomplete one.
  void (*select_groups)(Workspace&, Rows queries, std::span<const Span>, const KvLayer& index,
                        int top_k, int* selected);
  // Stores the keys of the tokens that complete a group.
  void (*store_index)(Rows keys, std::span<const Span>, const KvLayer& index);
  void (*convolve)(Workspace&, Rows x, std::span<const Span>, const StateLayer&, const Convolution&,
                   Rows out);
  // Runs DeltaNet's recurrence or, without `beta`, Mamba's.
  void (*recur)(Workspace&, Rows qkv, Rows dt, const Rows* beta, std::span<const Span>,
                const StateLayer&, const Recurrence&, Rows out);
  // Writes the mean over x's streams, each multiplied by the sigmoid of its gates.
  void (*mix_streams)(Workspace&, Rows x, Rows gates, Rows out);
  void (*add_to_streams)(Workspace&, Rows x, Rows addend, Rows weights, Rows out);
  void (*dot_by_head)(Workspace&, Rows a, Rows b, Rows out);
  // Returns NaN if any value is NaN.
  float (*maximum)(const float* values, int count);
  // Writes exp((value - peak) * scale), padded to a multiple of kGroup, and returns the sum.
  double (*exponentiate)(const float* values, int count, float peak, float scale, float* out);
  // Reads memory as fast as we know how, to measure the machine. Returns a sum of what it read.
  uint32_t (*read_memory)(Workspace&, const uint8_t* data, size_t bytes);
};

}  // namespace tokenmill
