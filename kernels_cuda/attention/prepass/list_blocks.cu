// The second half of the pre-pass: each warp lists one tile's non-empty blocks.
#include "attention/prepass/list_blocks.cuh"
#include "constants.cuh"

struct Params {
  ListParams pass;
  const u32* cancelled;
};

KERNEL(THREADS, 4) jaxattn_attention_prepass_list_blocks(PARAMS(Params) p) {
  const u32 index = block_index() * (THREADS / 32) + warp_uniform(thread_index() / 32);
  if (index < p.pass.list_count && !is_cancelled(p.cancelled)) list_blocks(p.pass, index);
}
