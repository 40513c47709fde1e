"""Stands in for CPU kernels: it fills the tensors that it is given, without autograd."""

from tests.torch.ops.toy import reference


def forward(x, results, checkpoints):
    for result, value in zip(results, reference.pool(x), strict=True):
        result.copy_(value)


def backward(x, checkpoints, grad, gradients):
    weight = x.factor * x.counted[..., None]
    scaled = grad.pooled if x.gain is None else grad.pooled * x.gain
    gradients.probe.copy_(weight * x.payload @ scaled.mT)
    gradients.payload.copy_(weight * x.probe @ scaled)
    if x.gain is not None:
        gradients.gain.copy_((grad.pooled * ((weight * x.probe).mT @ x.payload)).sum((0, 1)))
    if grad.energy is not None:
        gradients.probe.add_(2 * x.probe * grad.energy[..., None])
    if grad.total is not None:
        gradients.payload.add_(grad.total[:, None])


def step(x, spread):
    spread.copy_(reference.track(x).spread)
