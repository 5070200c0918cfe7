"""Asks each of the daemon's models one question, through the `openai` client.

Usage: python examples/ask_every_model.py "What is the capital of France?"
"""

import os
import sys

from openai import BadRequestError, OpenAI

question = " ".join(sys.argv[1:]) or "What is the capital of France?"
client = OpenAI(
    base_url=os.environ.get("NEXAMUX_URL", "http://127.0.0.1:11435") + "/v1",
    api_key=os.environ.get("NEXAMUX_API_KEY", "none"),
)

# Nothing needs loading first, even if the models together are larger than the budget.
for model in client.models.list():
    try:
        reply = client.chat.completions.create(
            model=model.id, messages=[{"role": "user", "content": question}], temperature=0, max_tokens=64
        )
        print(f"{model.id!r} says {reply.choices[0].message.content!r}")
    except BadRequestError as error:
        print(f"{model.id!r} can't answer: {error.message}")
