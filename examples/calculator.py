"""A multi-turn task: arithmetic that is too hard without the calculator. Run this file to write its data.

python examples/calculator.py DATA_FOLDER
"""

import ast
import json
import operator
import random
import re
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from lockstep import Environment, Sample, ToolError, tool

OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}
MAX_LENGTH = 200
NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


class Calculator(Environment):
    has_calculated = False

    @tool
    def calculate(self, expression: str) -> str:
        """Evaluate arithmetic.

        Args:
            expression: numbers with + - * /
        """
        if len(expression) > MAX_LENGTH:
            raise ToolError("that is too long")
        try:
            value = _evaluate(ast.parse(expression.strip(), mode="eval").body)
            text = str(value if value.denominator == 1 else float(value))
        except (SyntaxError, ValueError, KeyError, ArithmeticError):
            raise ToolError("that cannot be evaluated") from None
        self.has_calculated = True
        return text

    def reward(self, sample: Sample) -> dict[str, float]:
        """`correct`: the last number of the last turn is the label."""
        numbers = NUMBER.findall(sample.response.rpartition("</think>")[2])
        last = Decimal(numbers[-1].replace(",", "")) if numbers else None
        is_correct = not sample.truncated and last == Decimal(sample.label)
        return {"tool": 0.2 * self.has_calculated, "correct": float(is_correct)}


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.BinOp(left, op, right):
            return OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case ast.UnaryOp(op, operand):
            return OPERATORS[type(op)](_evaluate(operand))
    raise ValueError


QUESTIONS = {
    "What is {a} times {b}?": "*",
    "What is {a} minus {b}?": "-",
    "What is {b} less than {a}?": "-",
    "A crate holds {a} bolts. How many do {b} crates hold?": "*",
    "A town has {a} houses and builds {b} more. How many has it now?": "+",
    "A tank holds {a} litres and loses {b}. How much is left?": "-",
}


def _solved(question: str, a: int, b: int) -> list[dict[str, Any]]:
    """The chat template writes the call in the model's own form."""
    arguments = {"expression": f"{a} {QUESTIONS[question]} {b}"}
    result = Calculator().calculate(**arguments)
    return [
        {"role": "user", "content": question.format(a=a, b=b)},
        {"role": "assistant", "content": "", "tool_calls": [{"name": "calculate", "arguments": arguments}]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": f"The answer is {result}."},
    ]


def write_data(folder: Path) -> None:
    """A small model needs to be shown how, so two solved questions come first."""
    generator = random.Random(0)
    questions = list(QUESTIONS)
    rows = []
    shown = [*_solved(questions[0], 12, 34), *_solved(questions[1], 57, 8)]
    for pair in generator.sample(range(500 * 400), 2200):
        asked, _, result, _ = _solved(generator.choice(questions), 500 + pair // 400, 100 + pair % 400)
        rows.append(json.dumps({"prompt": [*shown, asked], "label": result["content"]}) + "\n")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(rows[200:]))
    (folder / "test.jsonl").write_text("".join(rows[:200]))


if __name__ == "__main__":
    write_data(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
