// Converts, on the host, between the card's KV pages and the plain form that state files hold.
#include "kernels/cuda/kv_page.cuh"

namespace
{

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
};

template <int D, bool Int8>
void walk_token(Walk &walk, KeyPage<D, Int8> &page, int token)
{
    for (int chunk = 0; chunk < page.CHUNKS; chunk++) {
        if constexpr (Int8)
            if (int d = chunk * sizeof(uint4); d % SCALE_DIMS == 0)
                walk.pass(&page.scales[d / SCALE_DIMS][token], sizeof(half));
        walk.pass(&page.chunks[chunk][token], sizeof(uint4));
    }
}

template <int D, bool Int8>
void walk_token(Walk &walk, ValuePage<D, Int8> &page, int token)
{
    for (int d = 0; d < D; d++) {
        auto *value = &page.chunks[token / CHUNK][d / 8 + d % 8 * (D / 8)].at[token % CHUNK];
        if constexpr (Int8) {
            if (d % SCALE_DIMS == 0)
                walk.pass(&page.scales[d / SCALE_DIMS][token], sizeof(half));
            walk.pass_biased(value);
        } else {
            walk.pass(value, sizeof *value);
        }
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
    visit_cache(conversion->shape, [&](auto cache) {
        if (conversion->holds_values)
            walk_page<typename decltype(cache)::Values>(*conversion);
        else
            walk_page<typename decltype(cache)::Keys>(*conversion);
    });
}
