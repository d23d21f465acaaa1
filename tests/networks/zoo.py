"""Small modules of many architectures, and synthetic owners of unequal size."""

import random

import torch
from torch import nn

INPUT_WIDTH = 12


def make_owner_data(sizes=(37, 32, 29, 26, 3, 0), outputs=1, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    data = {}
    for i, size in enumerate(sizes):
        x = torch.randn(size, INPUT_WIDTH, generator=generator, dtype=dtype) + 0.1 * i
        data[f"owner {i:02}"] = x, x[:, :outputs].tanh() + 0.1 * i
    return data


class CustomModule(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.function, self.a, self.head = forward, nn.Linear(INPUT_WIDTH, 8), nn.Linear(8, 1)
        for name, member in members.items():
            is_buffer = torch.is_tensor(member) and not isinstance(member, nn.Parameter)
            self.register_buffer(name, member) if is_buffer else setattr(self, name, member)

    def forward(self, x):
        return self.head(self.function(self, x))


class SquareFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x / 4

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0] / 2


def build_mlp(*layers):
    return nn.Sequential(nn.Linear(INPUT_WIDTH, 8), *layers, nn.Linear(8, 1))


def build_recurrent_module(layer_type):
    return CustomModule(
        lambda module, x: module.b(x.view(-1, 4, 3))[0][:, -1], b=layer_type(3, 8, batch_first=True)
    )


def build_tied_module():
    net = build_mlp(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    net[3].weight = net[1].weight
    return net


def build_zero_head_module():
    net = CustomModule(lambda module, x: module.a(x - x.mean(0)))
    nn.init.zeros_(net.head.weight)
    return net


def build_frozen_module():
    net = build_mlp(nn.ReLU(), nn.Linear(8, 8))
    net[0].requires_grad_(False)
    return net


def forward_with_running_mean(module, x):
    if module.training:
        module.mean = 0.9 * module.mean + 0.1 * x.mean(0)
        module.seen += len(x)
    return module.a(x - module.mean)


def forward_with_in_place_ops(module, x):
    hidden, total = torch.zeros(len(x), 8, dtype=x.dtype), torch.tensor(1.0)
    hidden[:, :4] = module.a(x)[:, 4:]
    total += 1
    return hidden.unsqueeze_(0).relu_().squeeze(0) * total


def forward_with_call_counter(module, x):
    module.calls += 1
    return module.a(x)


def build_attention_module(dropout):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout, batch_first=True)
    return CustomModule(lambda module, x: module.b(module.a(x).view(-1, 2, 4)).flatten(1), b=layer)


def build_convolutional_module(shape, layer, *after):
    return nn.Sequential(nn.Unflatten(1, shape), layer, *after, nn.Flatten(), nn.LazyLinear(1))


BATCHABLE_MODULES = {
    "relu": lambda: build_mlp(nn.ReLU(inplace=True), nn.Linear(8, 8, bias=False), nn.ReLU()),
    "activations": lambda: build_mlp(nn.GELU(), nn.SiLU(), nn.ELU(), nn.PReLU(), nn.Softplus()),
    "layer norm": lambda: build_mlp(nn.LayerNorm(8), nn.Tanh(), nn.GroupNorm(2, 8), nn.RMSNorm(8)),
    "batch norm": lambda: build_mlp(nn.Tanh(), nn.BatchNorm1d(8), nn.Tanh()),
    "residual": lambda: CustomModule(
        lambda module, x: (h := module.a(x)) + module.b(h.relu()), b=nn.Linear(8, 8)
    ),
    "conv1d": lambda: build_convolutional_module(
        (2, 6), nn.Conv1d(2, 4, 3, padding=1), nn.MaxPool1d(2)
    ),
    "strided conv": lambda: build_convolutional_module(
        (2, 6), nn.Conv1d(2, 4, 2, 2, 1, 2, bias=False), nn.Tanh()
    ),
    "grouped conv": lambda: build_convolutional_module(
        (2, 6), nn.Conv1d(2, 4, 3, groups=2), nn.Tanh()
    ),
    "conv2d": lambda: build_convolutional_module(
        (1, 3, 4), nn.Conv2d(1, 3, 2), nn.Tanh(), nn.BatchNorm2d(3)
    ),
    "two convs": lambda: build_convolutional_module(
        (1, 3, 4), nn.Conv2d(1, 3, 2, padding=1), nn.Tanh(), nn.Conv2d(3, 2, (2, 3), stride=(2, 1))
    ),
    "gru": lambda: build_recurrent_module(nn.GRU),
    "lstm": lambda: build_recurrent_module(nn.LSTM),
    "attention": lambda: build_attention_module(0.0),
    "embedding": lambda: CustomModule(
        lambda module, x: module.b((x[:, 0] > 0).long()), b=nn.Embedding(2, 8)
    ),
    "fourier": lambda: CustomModule(
        lambda module, x: torch.fft.irfft(torch.fft.rfft(module.a(x)) * 0.5)
    ),
    "tied": build_tied_module,
    "frozen": build_frozen_module,
    "unused": lambda: CustomModule(lambda module, x: module.a(x), b=nn.Linear(2, 2)),
    "scalar": lambda: CustomModule(
        lambda module, x: module.a(x) * module.b, b=nn.Parameter(torch.tensor(0.5))
    ),
    "own buffers": lambda: CustomModule(
        forward_with_running_mean, mean=torch.zeros(INPUT_WIDTH), seen=torch.tensor(0)
    ),
    "mask": lambda: CustomModule(
        lambda module, x: (module.a(x) + module.mask).softmax(1),
        mask=torch.tensor([0.0] * 7 + [-torch.inf]),
    ),
    "across rows": lambda: CustomModule(lambda module, x: module.a(x - x.amax(0))),
    "across rows, behind zeros": build_zero_head_module,
    "own gradient": lambda: CustomModule(lambda module, x: SquareFunction.apply(module.a(x))),
    "in place": lambda: CustomModule(forward_with_in_place_ops),
}
STOCHASTIC_MODULES = {
    "dropout": lambda: build_mlp(nn.Dropout(0.3), nn.Linear(8, 8), nn.Dropout(0.2)),
    "noise": lambda: CustomModule(lambda module, x: module.a(x + 0.1 * torch.randn_like(x))),
    "attention with dropout": lambda: build_attention_module(0.2),
}
UNBATCHABLE_MODULES = {
    "branch": lambda: CustomModule(lambda module, x: module.a(x) if x[0, 0] > 0 else -module.a(x)),
    "selection": lambda: CustomModule(lambda module, x: module.a(x) + x[x > 0].sum() / 100),
    "numpy": lambda: CustomModule(lambda module, x: module.a(x) * float(abs(x.numpy()).max() < 3)),
    "python state": lambda: CustomModule(forward_with_call_counter, calls=0),
    "python draws": lambda: CustomModule(lambda module, x: module.a(x) * (random.random() < 2)),
    "cumulative norm": lambda: build_mlp(nn.Tanh(), nn.BatchNorm1d(8, momentum=None)),
}


def build_named_module(name, dtype=torch.float64):
    torch.manual_seed(0)
    net = (BATCHABLE_MODULES | STOCHASTIC_MODULES | UNBATCHABLE_MODULES)[name]().to(dtype)
    net.eval()(torch.zeros(2, INPUT_WIDTH, dtype=dtype))  # lazy layers infer their shapes
    return net.train()
