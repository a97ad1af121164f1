"""Lets the model call a function, through the official client (pip install openai).

python -m runtime.serve BUNDLE
python samples/tool_calling.py [http://127.0.0.1:8000/v1]
"""

import json
import os
import sys

from openai import OpenAI

WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def get_weather(city: str) -> dict[str, int]:
    """Stands in for a weather service."""
    return {"celsius": 21 if city == "Paris" else 15}


url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=url, api_key=os.environ.get("DELTAPORT_API_KEY", "none"))
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "What is the weather in Paris?"}]

for _ in range(5):  # A model can call tools for ever.
    response = client.chat.completions.create(model=model, messages=messages, tools=[WEATHER_TOOL], temperature=0)
    messages.append(message := response.choices[0].message)
    if not message.tool_calls:
        print(message.content)
        break
    for call in message.tool_calls:
        result = json.dumps(get_weather(**json.loads(call.function.arguments)))
        print(f"{call.function.name}({call.function.arguments}) -> {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
