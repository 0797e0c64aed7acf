"""A policy and a reward function, adapted to the callables of zges.py."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from demos.reasoning import Questions
from demos.zges.journal import Journal
from runtime import rewards
from runtime.data_loading import Row
from runtime.math_answers import extract_last_box, parse_plain_number
from zges import Trace

if TYPE_CHECKING:
    from demos.zges.main import Options
    from runtime.offline_generation import Generator


def get_builtin_reward_name(options: "Options", questions: Questions) -> str:
    """Return the name of the reward in runtime/rewards.py, or "" for a user's function."""
    if not options.reward:
        return getattr(questions.task.reward, "__name__", "")
    file, _, name = options.reward.rpartition(":")
    return name if Path(file).resolve() == Path(rewards.__file__).resolve() else ""


def extract_vote(completion: str, reward_name: str) -> Hashable | None:
    """Return the answer that `completion` votes for. Numbers are compared by value.

    The math reward reads only a box. Another may read any text, so without a box the answer is the
    content of <answer> tags, or else all that follows the thinking.
    """
    text = rewards.extract_final_answer(completion)
    if reward_name == "compute_arithmetic_reward":
        answer = rewards.extract_last_number(text)
    elif reward_name == "compute_code_reward":
        return text.strip() or None  # spaces are significant
    else:
        answer = extract_last_box(text)
        if not answer and reward_name != "compute_math_reward":
            answer = [text, *re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)][-1].strip()
    if not answer:
        return None
    number = parse_plain_number(answer)
    return answer.replace(" ", "") if number is None else number


def format_question(prompt: Any) -> str:
    """Return the text that the PRM reads. It has a system message of its own."""
    if isinstance(prompt, str):
        return prompt
    contents = (message.get("content") for message in prompt if message["role"] != "system")
    return "\n\n".join(str(content) for content in contents if content)


class Solver:
    """Generates and grades traces for one list of questions."""

    journal: Journal  # of the current stage

    def __init__(
        self, options: "Options", questions: Questions, generator: "Generator", rows: list[Row]
    ) -> None:
        self.options, self.questions, self.rows = options, questions, rows
        self.generator = generator
        tokenizer = generator.tokenizer
        self.prompts = [questions.encode(row, tokenizer) for row in rows]
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self.newline_tokens = frozenset(token for token, text in enumerate(texts) if "\n" in text)
        size = options.step_tokens
        self.step_tokens = options.max_new_tokens // 16 if size is None else size
        self.reward_name = get_builtin_reward_name(options, questions)

    def extend(self, traces: list[Trace], to_end: bool) -> list[Trace]:
        limit, new_tokens = self.options.max_new_tokens, [list[int]() for _ in traces]

        def is_finished(i: int) -> bool:
            ended = bool(new_tokens[i]) and new_tokens[i][-1] in self.generator.end_tokens
            return ended or traces[i].length + len(new_tokens[i]) == limit

        def generate_tokens(max_count: int, stop_tokens: frozenset[int] = frozenset()) -> None:
            indices = [i for i in range(len(traces)) if not is_finished(i)]
            prompts = [
                sum([*traces[i].steps, new_tokens[i]], self.prompts[traces[i].question])
                for i in indices
            ]
            token_limits = [
                min(max_count, limit - traces[i].length - len(new_tokens[i])) for i in indices
            ]
            completions = self.journal.generate_tokens(
                self.generator, prompts, token_limits, self.options.temperature, stop_tokens
            )
            for i, tokens in zip(indices, completions, strict=True):
                new_tokens[i] += tokens

        if self.step_tokens and not to_end:
            generate_tokens(self.step_tokens)
        generate_tokens(limit, frozenset() if to_end else self.newline_tokens)
        return [
            Trace(trace.question, trace.steps + self.split_steps(new_tokens[i]), is_finished(i))
            for i, trace in enumerate(traces)
        ]

    def split_steps(self, tokens: list[int]) -> tuple[list[int], ...]:
        """Return the steps that generating one at a time would have given."""
        steps: list[list[int]] = [[]]
        for token in tokens:
            if len(steps[-1]) > self.step_tokens and steps[-1][-1] in self.newline_tokens:
                steps.append([])
            steps[-1].append(token)
        return tuple(steps)

    def decode_trace(self, trace: Trace) -> str:
        return self.generator.decode_completion(sum(trace.steps, []))

    def format_prm_inputs(self, traces: list[Trace]) -> tuple[list[str], list[list[str]]]:
        """Return questions and steps as text, since the PRM has a tokenizer of its own."""
        questions = [format_question(self.rows[trace.question]["prompt"]) for trace in traces]
        decode = self.generator.decode_completion
        return questions, [list(map(decode, trace.steps)) for trace in traces]

    def is_correct(self, traces: list[Trace]) -> list[float]:
        keys = [(trace.question, self.decode_trace(trace)) for trace in traces]
        distinct = list(dict.fromkeys(keys))
        rows, texts = [self.rows[i] for i, _ in distinct], [text for _, text in distinct]
        outcomes = dict(zip(distinct, self.questions.check_answers(rows, texts), strict=True))
        return [outcomes[key] for key in keys]

    def extract_answer(self, trace: Trace) -> Hashable | None:
        return extract_vote(self.decode_trace(trace), self.reward_name)
