"""`decorate` leaves exact what a model's own 16-bit mode leaves exact."""

import diffusers
import pytest
import torch
import transformers
from torch import nn

import fusestep


def decorated(model, **options):
    return fusestep.amp.decorate(model, fusestep.AdamW(model.parameters()), **options)[0]


SIZES = dict(vocab_size=99, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "GPTNeoX", "Qwen3", "Gemma3Text"])
def test_buffers_have_the_dtypes_of_transformers_own_bf16(family):
    def build(**options):
        config = getattr(transformers, f"{family}Config")(**SIZES, num_key_value_heads=2)
        return transformers.AutoModelForCausalLM.from_config(config, **options)

    model, own = decorated(build()), dict(build(dtype=torch.bfloat16).named_buffers())
    frequencies = {name: x for name, x in model.named_buffers() if "inv_freq" in name}
    assert frequencies and all(
        x.dtype == torch.float32 and torch.equal(x, own[name]) for name, x in frequencies.items()
    )
    assert model(torch.randint(99, (2, 9))).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_that_the_model_keeps_in_fp32(dtype, tmp_path):
    config = transformers.T5Config(vocab_size=50, d_model=32, d_ff=32, num_layers=1, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    model, own = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, dtype=x) for x in (torch.float32, dtype)
    )
    kinds = [
        {k: p.dtype for k, p in x.named_parameters() if "norm" not in k}
        for x in (decorated(model, dtype=dtype), own)
    ]
    assert kinds[0] == kinds[1] and (torch.float32 in kinds[0].values()) == (dtype == torch.float16)
    tokens = torch.randint(50, (2, 5))
    assert model(tokens, labels=tokens).loss.isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("by_name", [False, True])
def test_diffusers_timesteps_arrive_exactly(by_name):
    blocks = dict(block_out_channels=(32,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",))
    unet, seen, steps = decorated(diffusers.UNet2DModel(**blocks)), [], torch.tensor([997.0, 513.0])
    unet.time_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0].tolist()))
    noisy = torch.randn(2, 3, 8, 8)
    assert (unet(noisy, timestep=steps) if by_name else unet(noisy, steps)).sample.dtype == torch.bfloat16
    assert seen == [[997, 513]]


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("rates", torch.tensor([1.001, 0.3333, 7.77, 0.123]))

    def forward(self, x, t):
        self.phases = t * self.rates
        return self.linear(x + self.phases.sin().to(x.dtype))


def test_any_other_model_names_them():
    model, t = decorated(Timed(), keep_fp32="rates", keep_inputs="t"), torch.tensor(997.0)
    assert model(torch.ones(4), t).dtype == torch.bfloat16 and torch.equal(model.phases, t * Timed().rates)
    with pytest.raises(ValueError, match="keep_inputs has 'time'"):
        decorated(other := Timed(), keep_inputs=["time"])
    assert other.linear.weight.dtype == torch.float32
