"""Random LoRA adapters, made and saved by PEFT, and what PEFT computes with them."""

import warnings

import peft
import torch
import transformers


def in_transformers(model, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(model)
    has_images = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    return kind.from_pretrained(model, dtype=dtype)


def linear_modules(model, without=("lm_head",)):
    """Unlike PEFT's `all-linear`, it leaves out experts and routers."""
    modules = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    return [name for name in modules if not name.endswith(without)]


@torch.no_grad()
def save_adapter(model, folder, seed=0, strength=0.05, without=("lm_head",), saving=None, **options):
    """PEFT starts one factor at 0, which would hide every fault, so all that it trains is drawn at random."""
    base = in_transformers(str(model))
    torch.manual_seed(seed)
    usual = {"r": 8, "lora_alpha": 12, "target_modules": linear_modules(base, without), "task_type": "CAUSAL_LM"}
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(base, peft.LoraConfig(**usual | options))
        for parameter in adapted.parameters():
            if parameter.requires_grad and not parameter.any():
                parameter.normal_(0, strength)
            elif parameter.requires_grad:
                parameter.mul_(1 + strength * torch.randn_like(parameter))
        adapted.save_pretrained(folder, **{"save_embedding_layers": False} | (saving or {}))
    return str(folder)


@torch.no_grad()
def peft_logprobs(model, adapter, tokens, dtype=torch.float32):
    """Of each token after the first."""
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.PeftModel.from_pretrained(in_transformers(str(model), dtype), adapter)
    ids = torch.tensor([tokens])
    return adapted(input_ids=ids).logits[0, :-1].float().log_softmax(1).gather(1, ids[:, 1:].T)[:, 0]
