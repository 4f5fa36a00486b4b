// Schedules a ragged batch on the device. It writes the queues of queues.cuh, and for combine.cu the tokens whose keys
// are split and the gaps of padding between the sequences.
//
// It is one CTA, with a thread for each of THREADS sequences at a time. A first pass sums the work, which gives a CTA's
// fair share. A second splits the sequences that are long beside that share, sorts them longest first, and writes their
// tiles. A sequence's tiles stay together, so that they find each other's keys in L2.
//
// No value of `cu_q_lens` or of the lengths makes more tiles or slots than the host has room for; see
// jaxattn/_backends/cuda/decode/ragged/schedule.py.
//
// Constants: those of attention/mask.cuh, with HAS_LENGTHS.
#include "decode/per_sequence.cuh"
#include "decode/ragged/queues.cuh"

struct QueuePlan {
  FastDivmod tile_tokens, block_kv;
  int head_tiles, ctas;
  int first_tile;  // Where the queue starts in `tiles`.
  // A split has at least `min_blocks`, and at least a part of the fair share. That part is `share_per_token` for each
  // token of the tile, because each has a partial result to write, but no less than `min_share`.
  int min_blocks;
  float share_per_token, min_share;
};

struct Params {
  // [calls, sequences + 1], where `vmap` makes several calls. If it is null, each sequence is a call of its own, whose
  // first `q_lengths` rows are real.
  const int* cu_q_lens;
  PerSequence lengths, q_lengths;
  MaskParams mask;  // `q_len` is the rows of one call, and `kv_len` the cache's capacity.
  FastDivmod sequences_per_call;
  int batch_size, rows;  // Both count all the calls.
  int tree_width;
  int num_splits, most_split_tokens;  // If the first is not 0, it is the splits of sequences of up to so many tokens.
  int shares_ctas;                    // Whether one launch serves both queues.
  float long_weight;  // In such a launch, what a block of the long queue counts for when the CTAs are divided.
  QueuePlan queues[2];
  RaggedHeader* header;
  RaggedTile* tiles;
  Combination* combinations;
  Span* gaps;
};

struct alignas(16) Sequence {
  int batch, first_row;
  int q_offset, q_len, kv_len;  // `q_len` is 0 if the sequence has no rows or is skipped.
  int queue, tiles;
  int blocks;  // The KV blocks of its last tile, which stands for all of them.
  int splits;
  int first_tile, first_slot, first_combination;

  DEVICE Span keys_seen_by(const Params& p, Span tokens) const {
    return Mask{p.mask, {q_offset, q_len, kv_len}}.keys_seen_by(tokens);
  }
  // Tiles are laid out backwards from the last token, so that a partial tile is the cheapest of a causal sequence.
  DEVICE Span tokens_of(const QueuePlan& plan, int tile) const {
    const int end = q_len - tile * plan.tile_tokens.value;
    return {max(end - plan.tile_tokens.value, 0), end};
  }
};

constexpr int WARPS = THREADS / 32, MOST_SCANNED = 5;
constexpr int NUMBERS_AT = THREADS * sizeof(Sequence), TOTALS_AT = NUMBERS_AT + THREADS * sizeof(int);
static_assert(SHARED_BYTES == TOTALS_AT + WARPS * MOST_SCANNED * 4, "the planner counts shared memory differently");

// Shared memory has a Sequence and an int for each thread.
DEVICE u32 sequence_at(int i) { return shared_base() + i * sizeof(Sequence); }
DEVICE u32 number_at(int i) { return shared_base() + NUMBERS_AT + i * sizeof(int); }

// Replaces each of a thread's values by the sum, under `add`, of those of the threads before it, and gives the sums
// over all threads. Zero must be the identity. It starts with a barrier.
template <typename T, int N, typename Add>
DEVICE void scan(T (&values)[N], T (&totals)[N], Add add) {
  const int lane = lane_index(), own_warp = thread_index() / 32;
  const auto at = [](int warp, int i) { return shared_base() + TOTALS_AT + (i * WARPS + warp) * sizeof(T); };
  sync_block();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    T total = values[i];
    values[i] = totals[i] = 0;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const T other = shuffle_xor(total, distance);
      values[i] = lane & distance ? add(values[i], other) : values[i];
      total = add(total, other);
    }
    if (lane == 0) store_shared(at(own_warp, i), total);
  }
  sync_block();
#pragma unroll
  for (int i = 0; i < N * WARPS; ++i) {
    const T other = load_shared<T>(at(i % WARPS, i / WARPS));
    values[i / WARPS] = i % WARPS < own_warp ? add(values[i / WARPS], other) : values[i / WARPS];
    totals[i / WARPS] = add(totals[i / WARPS], other);
  }
}

DEVICE Span blocks_of(Span keys, const QueuePlan& plan) {
  return keys.empty() ? Span{0, 0} : Span{floor_div(keys.begin, plan.block_kv), ceil_div(keys.end, plan.block_kv)};
}

// Reads the sequences in order, THREADS at a time. It follows the rule of jaxattn/_backends/common/ragged_rows.py.
struct Reader {
  int reach = 0;  // The farthest end of the sequences so far whose rows run forward within their call.
  Sequence own;
  Span gap;  // The rows of padding that this thread's sequence leaves between the reach before it and its own.

  DEVICE void read(const Params& p, int first_batch) {
    const int batch = min(first_batch + thread_index(), p.batch_size - 1),
              call = floor_div(batch, p.sequences_per_call);
    const int length = length_or(p.lengths, batch, p.mask.kv_len),
              queries = length_or(p.q_lengths, batch, p.mask.q_len);
    Span rows = {0, min(queries, p.mask.q_len)};
    if (p.cu_q_lens) rows = {load_constant(p.cu_q_lens + batch + call), load_constant(p.cu_q_lens + batch + call + 1)};
    const bool is_within =
        first_batch + thread_index() == batch && 0 <= rows.begin && !rows.empty() && rows.end <= p.mask.q_len;
    rows = is_within ? Span{rows.begin + call * p.mask.q_len, rows.end + call * p.mask.q_len} : Span{0, 0};

    int before[1] = {rows.end}, farthest[1];
    scan(before, farthest, [](int a, int b) { return max(a, b); });
    const int start = max(before[0], reach), q_len = rows.begin >= start ? rows.end - rows.begin : 0;
    reach = max(reach, farthest[0]);
    gap = {start, q_len ? rows.begin : rows.end};

    own = {batch, rows.begin, length - (p.cu_q_lens ? q_len : queries), q_len, min(length, p.mask.kv_len)};
    if (q_len == 0) return;
    own.queue = q_len <= p.queues[SHORT_QUEUE].tile_tokens.value ? SHORT_QUEUE : LONG_QUEUE;
    const QueuePlan& plan = p.queues[own.queue];
    const Span blocks = blocks_of(own.keys_seen_by(p, own.tokens_of(plan, 0)), plan);
    own.tiles = ceil_div(q_len, plan.tile_tokens);
    own.blocks = max(blocks.end - blocks.begin, 1);
  }
};

// `work` is the blocks of all the tiles that share the CTAs of the sequence's queue.
DEVICE int splits_of(const Params& p, const Sequence& s, float work) {
  if (s.q_len == 0) return 1;
  if (p.num_splits) return s.q_len <= p.most_split_tokens ? min(p.num_splits, s.blocks) : 1;
  const QueuePlan& plan = p.queues[s.queue];
  const float fair_share = work * plan.head_tiles * fast_reciprocal(plan.ctas);
  const float part = fmaxf(min(s.q_len, plan.tile_tokens.value) * plan.share_per_token, plan.min_share);
  return max(int(s.blocks * fast_reciprocal(fmaxf(fair_share * part, plan.min_blocks))), 1);
}

// Returns the sequence whose place is the thread's own when the first `count` are sorted: the long queue first, and
// within a queue by the length of a split.
DEVICE Sequence sorted(const Sequence& own, int count) {
  const int length = min(floor_div(own.blocks, own.splits), (1 << 30) / THREADS - 1);
  const int key = (own.queue << 30) + length * THREADS + (THREADS - 1 - thread_index());
  store_shared(number_at(thread_index()), key);
  sync_block();
  int rank = 0;
#pragma unroll 4
  for (int i = 0; i < count; i += 4) {
    const auto others = load_shared<Vector<int, 4>>(number_at(i));
#pragma unroll
    for (const int other : others.at) rank += other > key;
  }
  store_shared(sequence_at(thread_index() < count ? rank : thread_index()), own);
  sync_block();
  return load_shared<Sequence>(sequence_at(thread_index()));
}

// Writes a sequence's `index`-th tile, counting each split as one.
DEVICE void write_tile(const Params& p, const Sequence& s, int index) {
  const QueuePlan& plan = p.queues[s.queue];
  const int tile = floor_div(index, s.splits), split = index - tile * s.splits;
  const Span tokens = s.tokens_of(plan, tile), seen = s.keys_seen_by(p, tokens), blocks = blocks_of(seen, plan);
  const int each = floor_div(blocks.end - blocks.begin, s.splits), longer = blocks.end - blocks.begin - each * s.splits;
  const auto start_of = [&](int i) { return (blocks.begin + i * each + min(i, longer)) * plan.block_kv.value; };
  const Span keys = {max(start_of(split), seen.begin), min(start_of(split + 1), seen.end)};
  p.tiles[s.first_tile + index] = {s.batch,
                                   s.first_row + tokens.begin,
                                   tokens.end - tokens.begin,
                                   s.q_offset + tokens.begin,
                                   keys.empty() ? Span{0, 0} : keys,
                                   s.first_slot + tokens.begin * s.splits + split,
                                   s.splits,
                                   s.keys_seen_by(p, {0, 1}).begin,
                                   s.q_len <= p.tree_width ? s.q_offset : 1 << 30};
  if (s.splits == 1) return;
#pragma unroll 1
  for (int token = tokens.begin + split; token < tokens.end; token += s.splits)
    p.combinations[s.first_combination + token] = {s.batch, s.first_row + token, s.first_slot + token * s.splits,
                                                   s.splits};
}

// The indices of the counts of what has been written. The first two are the queues' tiles.
constexpr int SLOTS = 2, COMBINATIONS = 3, GAPS = 4;

// Writes all that belongs to the sequences that have just been read, of which `count` exist, and adds it to `written`.
DEVICE void write_sequences(const Params& p, const Reader& reader, int count, int (&written)[MOST_SCANNED]) {
  Sequence s = sorted(reader.own, count);
  const int tiles = s.tiles * s.splits, split_tokens = s.splits > 1 ? s.q_len : 0;
  const bool is_long = s.queue == LONG_QUEUE;
  int before[] = {is_long ? 0 : tiles, is_long ? tiles : 0, split_tokens * s.splits, split_tokens, !reader.gap.empty()};
  int totals[MOST_SCANNED];
  scan(before, totals, [](int a, int b) { return a + b; });
  if (!reader.gap.empty()) p.gaps[written[GAPS] + before[GAPS]] = reader.gap;
  s.first_tile = p.queues[s.queue].first_tile +
                 (is_long ? written[LONG_QUEUE] + before[LONG_QUEUE] : written[SHORT_QUEUE] + before[SHORT_QUEUE]);
  s.first_slot = written[SLOTS] + before[SLOTS];
  s.first_combination = written[COMBINATIONS] + before[COMBINATIONS];
  store_shared(sequence_at(thread_index()), s);
  store_shared(number_at(thread_index()), before[SHORT_QUEUE] + before[LONG_QUEUE]);
  sync_block();

  // Each thread takes a tile, and searches for the last sequence that starts at or before it.
#pragma unroll 1
  for (int tile = thread_index(); tile < totals[SHORT_QUEUE] + totals[LONG_QUEUE]; tile += THREADS) {
    int owner = 0;
#pragma unroll
    for (int step = THREADS / 2; step > 0; step /= 2)
      owner += load_shared<int>(number_at(owner + step)) <= tile ? step : 0;
    write_tile(p, load_shared<Sequence>(sequence_at(owner)), tile - load_shared<int>(number_at(owner)));
  }
#pragma unroll
  for (int i = 0; i < MOST_SCANNED; ++i) written[i] += totals[i];
}

DEVICE void write_header(const Params& p, const int (&written)[MOST_SCANNED], const float (&work)[2], Span last_gap) {
  RaggedHeader header = {};
  const int ctas = p.queues[LONG_QUEUE].ctas;
  const float long_work = work[LONG_QUEUE] * p.long_weight;
  const float long_share = long_work * fast_reciprocal(fmaxf(work[SHORT_QUEUE] + long_work, 1.f));
  header.long_ctas = min(min(int(long_share * ctas) + 1, ctas), written[LONG_QUEUE] * p.queues[LONG_QUEUE].head_tiles);
#pragma unroll
  for (int queue = 0; queue < 2; ++queue) {
    const QueuePlan& plan = p.queues[queue];
    const int own_ctas = !p.shares_ctas ? plan.ctas : queue == LONG_QUEUE ? header.long_ctas : ctas - header.long_ctas;
    header.begin[queue] = plan.first_tile * plan.head_tiles;
    header.end[queue] = header.begin[queue] + written[queue] * plan.head_tiles;
    header.next[queue] = header.begin[queue] + own_ctas;
  }
  header.combinations = written[COMBINATIONS];
  header.gaps = written[GAPS] + !last_gap.empty();
  p.gaps[written[GAPS]] = last_gap;
  *p.header = header;
}

KERNEL(THREADS, 1) jaxattn_decode_ragged_schedule(PARAMS(Params) p) {
  Reader reader;
  float own_work[2] = {}, work[2];
#pragma unroll 1
  for (int first = 0; first < p.batch_size; first += THREADS) {
    reader.read(p, first);
    const float blocks = float(reader.own.tiles) * reader.own.blocks;
#pragma unroll
    for (int queue = 0; queue < 2; ++queue) own_work[queue] += reader.own.queue == queue ? blocks : 0.f;
  }
  scan(own_work, work, [](float a, float b) { return a + b; });

  // A batch that was read in one go is still in the registers.
  const bool reads_again = p.batch_size > THREADS;
  if (reads_again) reader.reach = 0;
  int written[MOST_SCANNED] = {};
#pragma unroll 1
  for (int first = 0; first < p.batch_size; first += THREADS) {
    if (reads_again) reader.read(p, first);
    const float alone = reader.own.queue == LONG_QUEUE ? work[LONG_QUEUE] : work[SHORT_QUEUE];
    reader.own.splits = splits_of(p, reader.own, p.shares_ctas ? work[SHORT_QUEUE] + work[LONG_QUEUE] : alone);
    write_sequences(p, reader, min(p.batch_size - first, THREADS), written);
  }
  if (thread_index() == THREADS - 1) write_header(p, written, work, {reader.reach, p.rows});
}
