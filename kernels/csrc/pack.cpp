// Writes weights into panels, and reads single rows back for the embedding, so a tied head is stored once.
#include <algorithm>

#include "runtime.h"
#include "weight_formats.h"

namespace {

// Takes `count` inputs from `first` on; `padded` is how many the block holds.
template <class Format>
void pack_block(const void* const* sources, int first, int count, int padded, uint8_t* block) {
  using Stored = typename Format::Stored;
  // Staged, so that the compiler can transpose whole vectors.
  Stored columns[PANEL][K_BLOCK] = {};
  for (int column = 0; column < PANEL; column++) {
    if (!sources[column]) continue;
    if constexpr (Format::SCALED) {
      int16_t levels[K_BLOCK];
      const float scale = Format::quantize(static_cast<const float*>(sources[column]) + first, count, 127, levels);
      store(block + column * sizeof(float), scale);
      std::copy_n(levels, count, columns[column]);
    } else {
      std::copy_n(static_cast<const Stored*>(sources[column]) + first, count, columns[column]);
    }
  }
  Stored* step = reinterpret_cast<Stored*>(block + Format::HEADER_BYTES);
  for (int k = 0; k < padded; k += Format::K_STEP, step += Format::K_STEP * PANEL)
    UNROLL for (int within = 0; within < Format::K_STEP; within++)
      UNROLL for (int column = 0; column < PANEL; column++) step[Format::index(within, column)] = columns[column][k + within];
}

template <class Format>
void unpack_column(const uint8_t* block, int count, int column, float* out) {
  using Stored = typename Format::Stored;
  const Stored* elements = reinterpret_cast<const Stored*>(block + Format::HEADER_BYTES);
  if constexpr (Format::SCALED) {
    const float scale = load<float>(block + column * sizeof(float));
    for (int k = 0; k < count; k++) out[k] = elements[Format::index(k, column)] * scale;
  } else {
    Stored row[K_BLOCK] = {};
    for (int k = 0; k < count; k++) row[k] = elements[Format::index(k, column)];
    for (int k = 0; k < count; k += LANES) store_up_to(out + k, Format::Element::read(row + k), count - k);
  }
}

}  // namespace

int32_t specserve_panel_width() { return PANEL; }

int64_t specserve_panel_bytes(ElementType type, int32_t inputs) {
  return with_format(type, [&](auto format) { return Layout<decltype(format)>(inputs).panel_bytes; });
}

// The destination must be zeroed: the scales of padding columns are not written.
void specserve_pack(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const PackOp*>(arguments);
  with_format(op.weight.type, [&](auto format) {
    using Format = decltype(format);
    const Layout<Format> layout(op.weight.inputs);
    runtime->pool.for_each(op.weight.panels, [&](int panel, int) {
      for (int block = 0, first = 0; block < layout.blocks; block++, first += K_BLOCK)
        pack_block<Format>(op.sources + panel * PANEL, first, std::min(K_BLOCK, op.weight.inputs - first),
                           layout.inputs_in(block), op.weight.data + layout.offset(panel, block));
    });
  });
}

void specserve_embed(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const EmbedOp*>(arguments);
  with_format(op.table.type, [&](auto format) {
    using Format = decltype(format);
    const Layout<Format> layout(op.table.inputs);
    runtime->pool.for_each(*op.tokens.count, [&](int row, int) {
      const int token = op.tokens.values[row];
      float* out = op.out.data + size_t(row) * op.out.width;
      for (int first = 0; first < op.table.inputs; first += K_BLOCK)
        unpack_column<Format>(op.table.data + layout.offset(token / PANEL, first / K_BLOCK),
                              std::min(K_BLOCK, op.table.inputs - first), token % PANEL, out + first);
    });
  });
}
