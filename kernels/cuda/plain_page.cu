// Converts, on the host, between the card's KV pages and the plain form that state files hold.
#include "kernels/cuda/kv_page.cuh"

namespace
{

struct Nibble {
    uint8_t *byte;
    int shift;
};

// Walks the plain form in order, and is told where the card keeps each part of it.
struct Walk {
    uint8_t *plain;
    bool to_plain;

    void pass(void *native, size_t bytes)
    {
        memcpy(to_plain ? plain : native, to_plain ? native : plain, bytes);
        plain += bytes;
    }
    void pass_biased(uint8_t *native)
    {
        if (to_plain)
            *plain++ = *native - VALUE_BIAS;
        else
            *native = *plain++ + VALUE_BIAS;
    }
    // A block's 32 codes of 4 bits. place(i) gives the card's byte and shift for one.
    template <class Place>
    void pass_nibbles(Place place)
    {
        for (int i = 0; i < SCALE_DIMS; i++) {
            Nibble native = place(i), own = {plain + i % 16, i / 16 * 4};
            Nibble from = to_plain ? native : own, to = to_plain ? own : native;
            *to.byte = (*to.byte & ~(15 << to.shift)) | (*from.byte >> from.shift & 15) << to.shift;
        }
        plain += SCALE_DIMS / 2;
    }
};

template <int D, int Bits>
void walk_block(Walk &walk, KeyPage<D, Bits> &page, int token, int block)
{
    auto *bytes = reinterpret_cast<uint8_t *>(&page.chunks[block][token]);
    if (Bits == 4)
        walk.pass_nibbles([&](int i) { return Nibble{bytes + i / 8 * 4 + i % 4, i % 8 / 4 * 4}; });
    for (int i = 0; Bits > 4 && i < Bits / 4; i++)
        walk.pass(&page.chunks[block * Bits / 4 + i][token], sizeof(uint4));
}

template <int D, int Bits>
void walk_block(Walk &walk, ValuePage<D, Bits> &page, int token, int block)
{
    auto at = [&](int i) {
        int d = block * SCALE_DIMS + i;
        return &page.chunks[token / CHUNK][d / 8 + (d % 8 >> (Bits == 4)) * (D / 8)].at[token % CHUNK];
    };
    if constexpr (Bits == 4)
        walk.pass_nibbles([&](int i) { return Nibble{at(i), i % 2 * 4}; });
    for (int i = 0; Bits > 4 && i < SCALE_DIMS; i++) {
        if constexpr (Bits == 8)
            walk.pass_biased(at(i));
        else
            walk.pass(at(i), sizeof(half));
    }
}

template <template <int, int> class Page, int D, int Bits>
void walk_token(Walk &walk, Page<D, Bits> &page, int token)
{
    for (int block = 0; block < D / SCALE_DIMS; block++) {
        if constexpr (Bits < 16)
            walk.pass(&page.scales[block][token], sizeof(half));
        walk_block(walk, page, token, block);
    }
}

template <class Page>
void walk_page(const page_conversion &conversion)
{
    Walk walk = {static_cast<uint8_t *>(conversion.plain), conversion.to_plain};
    for (int token = 0; token < PAGE_TOKENS; token++)
        for (int head = 0; head < conversion.shape.n_kv_heads; head++)
            walk_token(walk, static_cast<Page *>(conversion.native)[head], token);
}

} // namespace

void cuda_convert_page(const page_conversion *conversion)
{
    const attention_shape &shape = conversion->shape;
    if (has_strips(shape)) {
        page_conversion by_strip = *conversion;
        by_strip.shape.n_kv_heads *= key_size(&shape) / STRIP_SIZE;
        return visit_bits(conversion->holds_values ? shape.value_type : shape.key_type,
                          [&](auto bits) { walk_page<StripPage<bits.value>>(by_strip); });
    }
    visit_cache(shape, [&](auto cache) {
        if (conversion->holds_values)
            walk_page<typename decltype(cache)::Values>(*conversion);
        else
            walk_page<typename decltype(cache)::Keys>(*conversion);
    });
}
