"""Plans a ragged batch on decode/sm80/split_kv.cu: one launch with small tiles, and one with the largest."""

import dataclasses

from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.decode.ragged import geometry
from jaxattn._backends.cuda.decode.ragged.geometry import RaggedGeometry
from jaxattn._backends.cuda.decode.ragged.schedule import LONG, SHORT, Queue, RaggedSchedule
from jaxattn._backends.cuda.decode.sm80 import split_kv, tiles
from jaxattn._plan import Launch, Plan
from jaxattn._problems import Arrays, Call

_SHORT_ROWS = 16
"""The rows for each KV head in a tile of the short queue: those of one warp."""

limits = geometry.limits(most_decoded_rows=128)


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    return geometry.run(call, arrays, target.cuda_gpu, _plan)


@dataclasses.dataclass(frozen=True)
class Server:
    """The kernel as it is tiled for one queue. The `q_len` of `g` is the tokens of a tile."""

    g: RaggedGeometry
    tiling: tiles.Tiles
    queue: Queue

    @classmethod
    def of(cls, g: RaggedGeometry, queue: int, gpu: Gpu) -> "Server":
        rows = _SHORT_ROWS if queue == SHORT else tiles.most_rows(g)
        g = dataclasses.replace(g, q_len=max(rows // g.heads_per_kv, 1))
        t = tiles.choose(g, gpu) if queue == SHORT else tiles.choose_for_long_rows(g, gpu)
        ctas = gpu.sm_count * (2 if t.two_ctas_fit(g, gpu) else 1)
        return cls(g, t, Queue(tile_tokens=g.q_len, block_kv=t.block_kv, head_tiles=t.head_tiles(g), ctas=ctas))

    def launch(self, schedule: RaggedSchedule, queue: int) -> Launch:
        constants = {**schedule.results.constants(), "IS_RAGGED": True, "HAS_TREE_MASK": "tree_mask" in self.g.inputs}
        return split_kv.launch(self.g, self.tiling, constants, schedule.params(queue), self.queue.ctas)


def _plan(g: RaggedGeometry, gpu: Gpu) -> Plan:
    servers = [Server.of(g, queue, gpu) for queue in (SHORT, LONG)]
    schedule = RaggedSchedule(g, (servers[SHORT].queue, servers[LONG].queue), shares_ctas=False)
    has_short = g.is_ragged or "q_lengths" in g.inputs or g.q_len <= servers[SHORT].queue.tile_tokens
    queues = [*[LONG] * (g.q_len > servers[SHORT].queue.tile_tokens), *[SHORT] * has_short]
    return schedule.plan([servers[queue].launch(schedule, queue) for queue in queues], gpu)
