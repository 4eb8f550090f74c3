// Writes weights into panels, and reads single rows back for the embedding, so a tied head is stored once.
#include <algorithm>

#include "runtime.h"
#include "weight_formats.h"

namespace {

template <class Format>
void pack_header(const PackOp& op, int panel, int first, int count, uint32_t* header) {
  for (int k = 0; k < count; k += op.weight.group, header += PANEL) {
    const int group = (first + k) / op.weight.group;
    for (int column = 0, row = panel * PANEL; column < PANEL; column++, row++) {
      if (!op.sources[row]) continue;
      const uint32_t scale = (load<uint32_t>(op.scales[row] + group) + Format::ZERO_MASK / 2) & ~Format::ZERO_MASK;
      header[column] = scale | op.zeros[row][group];
    }
  }
}

// For FP4, a source row has two codes in each byte, `scales` has the output's scale, and `zeros` the groups' scales.
template <class Format>
void pack_fp4_panel(const PackOp& op, const Layout<Format>& layout, int panel) {
  for (int column = 0, row = panel * PANEL; column < PANEL; column++, row++) {
    if (!op.sources[row]) continue;
    store(op.weight.data + panel * layout.panel_bytes + column * sizeof(float), *op.scales[row] * Format::OUTPUT_SCALE);
    for (int block = 0; block < layout.blocks; block++) {
      uint8_t* header = op.weight.data + layout.offset(panel, block);
      const int first = block * K_BLOCK, count = layout.inputs_in(block);
      for (int group = 0; group < count / Format::GROUP; group++)
        header[group * PANEL + column] = Format::stored_scale(op.zeros[row][first / Format::GROUP + group]);
      // As `put` would, but for the four codes of a lane at once.
      const uint8_t* source = static_cast<const uint8_t*>(op.sources[row]) + first / 2;
      uint8_t* lane = header + layout.header_bytes + column % LANES * sizeof(uint32_t);
      for (int k = 0; k < count; k += 4, source += 2, lane += sizeof(U32)) {
        const uint32_t pairs = source[0] | source[1] << 16, codes = (pairs | pairs << 4) & 0x0f0f0f0f;
        store(lane, load<uint32_t>(lane) | codes << column / LANES * 4);
      }
    }
  }
}

template <class Format>
void pack_block(const PackOp& op, const Layout<Format>& layout, int panel, int block) {
  using Stored = typename Format::Stored;
  const int first = block * K_BLOCK, count = std::min(K_BLOCK, op.weight.inputs - first);
  uint8_t* header = op.weight.data + layout.offset(panel, block);
  if constexpr (Format::QUANTIZED) pack_header<Format>(op, panel, first, count, reinterpret_cast<uint32_t*>(header));

  // Staged, so that the compiler can transpose whole vectors.
  Stored columns[PANEL][K_BLOCK] = {};
  for (int column = 0; column < PANEL; column++)
    if (const void* source = op.sources[panel * PANEL + column])
      std::copy_n(static_cast<const Stored*>(source) + first, count, columns[column]);
  constexpr int INTERLEAVED = Format::BITS == 4 ? 4 : Format::QUANTIZED ? 2 : Format::K_STEP;  // inputs stored together
  for (int k = 0; k < layout.inputs_in(block); k += INTERLEAVED) {
    auto* steps = reinterpret_cast<Stored*>(header + layout.header_bytes + k * layout.INPUT_BYTES);
    UNROLL for (int within = 0; within < INTERLEAVED; within++)
      UNROLL for (int column = 0; column < PANEL; column++) Format::put(steps, within, column, columns[column][k + within]);
  }
}

// Only for floating-point and INT8 tables.
template <class Format>
void unpack_column(const Layout<Format>& layout, const uint8_t* header, int count, int column, float* out) {
  const auto* steps = reinterpret_cast<const typename Format::Stored*>(header + layout.header_bytes);
  if constexpr (Format::QUANTIZED) {
    for (int k = 0; k < count; k++) {
      const uint32_t word = load<uint32_t>(header + (k / layout.group * PANEL + column) * sizeof word), scale = word & ~0xff;
      out[k] = (int8_t(steps[paired_index(k, column)]) + Format::CENTER - int(word & 0xff)) * load<float>(&scale);
    }
  } else {
    for (int k = 0; k < count; k++) {
      typename Format::Operand halves[2];
      Format::read(steps, k / Format::K_STEP, halves[0], halves[1]);
      uint32_t bits = load<uint32_t>(reinterpret_cast<const uint32_t*>(halves) + column);
      if (Format::K_STEP == 2) bits = bits >> k % 2 * 16 << 16;  // a pair of BF16
      out[k] = load<float>(&bits);
    }
  }
}

}  // namespace

int32_t specserve_panel_width() { return PANEL; }

int64_t specserve_panel_bytes(const Weight* weight) {
  return with_format(*weight, [&](auto format) { return Layout<decltype(format)>(*weight).panel_bytes; });
}

// The destination must be zeroed.
void specserve_pack(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const PackOp*>(arguments);
  with_format(op.weight, [&](auto format) {
    const Layout<decltype(format)> layout(op.weight);
    runtime->pool.for_each(op.weight.panels, [&](int panel, int) {
      if constexpr (decltype(format)::IS_FP4) pack_fp4_panel(op, layout, panel);
      else for (int block = 0; block < layout.blocks; block++) pack_block(op, layout, panel, block);
    });
  });
}

void specserve_embed(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const EmbedOp*>(arguments);
  with_format(op.table, [&](auto format) {
    const Layout<decltype(format)> layout(op.table);
    runtime->pool.for_each(*op.tokens.count, [&](int row, int) {
      const int token = op.tokens.values[row] - op.first_token;
      float* out = op.out.data + size_t(row) * op.out.width;
      if (token < 0 || token >= op.end_token - op.first_token) return std::fill(out, out + op.out.width, 0.0f);
      for (int first = 0; first < op.table.inputs; first += K_BLOCK)
        unpack_column(layout, op.table.data + layout.offset(token / PANEL, first / K_BLOCK),
                      std::min(K_BLOCK, op.table.inputs - first), token % PANEL, out + first);
      for (int i = 0; i < op.out.width; i++) out[i] *= op.scale;
    });
  });
}
