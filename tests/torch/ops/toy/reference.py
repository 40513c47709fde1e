from tests.torch.ops.toy.inputs import PoolResults, TrackResults


def pool(x):
    pooled = x.factor * (x.probe * x.counted[..., None]).mT @ x.payload
    pooled = pooled if x.gain is None else pooled * x.gain
    return PoolResults(pooled, x.probe.square().sum(2), x.payload.sum(1))


def track(x):
    x.low.copy_(x.low.minimum(x.sample))
    x.high.copy_(x.high.maximum(x.sample))
    return TrackResults(x.high - x.low, x.low, x.high)
