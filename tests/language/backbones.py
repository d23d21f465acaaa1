"""A tiny GPT-2 with random weights."""


def write_tiny_backbone(directory, seed=0, **changes):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 6, "n_positions": 32, "vocab_size": 10}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = GPT2LMHeadModel(GPT2Config(**sizes | changes, bos_token_id=0, eos_token_id=0))
        for parameter in model.parameters():  # Include biases and norms, to detect swaps.
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return directory
