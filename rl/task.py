"""Everything that a run's settings point to, opened and checked before any worker starts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import xxhash
from torch import Tensor

from rl.chat import ChatFormat
from rl.config import Config
from rl.data import PromptSet, read_rows
from rl.errors import UserError
from rl.model.adapter import AdapterSpec
from rl.model.checkpoint import Checkpoint
from rl.model.hub import locate
from rl.model.peft_format import read_adapter, read_adapter_config
from rl.rewards.scoring import Scorer
from rl.samples import Prompt, Row


@dataclass(frozen=True)
class Task:
    model: Checkpoint
    adapter: AdapterSpec
    start: Mapping[str, Tensor] | None  # the tensors of --adapter
    chat: ChatFormat
    prompts: PromptSet
    eval_prompts: Mapping[str, list[Prompt]]
    score: Scorer
    context: int  # the longest prompt and response together

    @classmethod
    def open(cls, config: Config) -> "Task":
        """The quick checks come first, and the model, which may be a download, last."""
        assert config.model is not None and config.data is not None
        rows = read_rows(Path(config.data), config.prompt_key, config.label_key)
        eval_rows: dict[str, list[Row]] = {}
        for path in map(Path, config.eval_data):
            if path.stem in (*eval_rows, "step"):
                raise UserError(f"The metric eval/{path.stem} is taken, so {path} needs another file name.")
            eval_rows[path.stem] = read_rows(path, config.prompt_key, config.label_key)[: config.eval_prompts]
        score = Scorer(config.reward, config.reward_timeout)
        for group in (rows, *eval_rows.values()):
            score.check_labels(group)
        if config.adapter:
            read_adapter_config(Path(config.adapter))

        model = Checkpoint(locate(config.model))
        given, lora = read_adapter(Path(config.adapter), model) if config.adapter else None, config.lora
        if given:
            adapter = given.spec
        else:
            adapter = AdapterSpec.for_targets(model.names, lora.targets, lora.rank, lora.alpha, lora.expert_rank)
        chat, limit = ChatFormat(model.folder, config.system_prompt, config.thinking), model.geometry.max_positions
        if len(chat.tokenizer) > model.geometry.vocab_size:
            sizes = f"{len(chat.tokenizer)} tokens, and the model only {model.geometry.vocab_size}"
            raise UserError(f"The tokenizer in {model.folder} has {sizes}. They do not belong together.")
        if config.max_new_tokens >= limit:
            raise UserError(
                f"--max-new-tokens {config.max_new_tokens} leaves no room in the model's {limit} positions."
            )
        longest = min(config.max_prompt_tokens, limit - config.max_new_tokens)
        prompts = PromptSet(rows, chat, longest)
        prompts.check_template()
        prompts.take(0, config.prompts_per_step, config.seed)
        evaluations = {name: PromptSet(group, chat, longest).all() for name, group in eval_rows.items()}
        return cls(
            model,
            adapter,
            given.tensors if given else None,
            chat,
            prompts,
            evaluations,
            score,
            longest + config.max_new_tokens,
        )

    def digests(self) -> dict[str, str]:
        """Of the inputs that can change under an unchanged setting."""
        rows = json.dumps([(row.prompt, row.label, row.metadata) for row in self.prompts.rows]).encode()
        template = str(self.chat.tokenizer.chat_template).encode()
        inputs = {"training data": rows, "chat template": template, "reward's file": self.score.source()}
        return {name: xxhash.xxh3_64_hexdigest(content) for name, content in inputs.items()}
