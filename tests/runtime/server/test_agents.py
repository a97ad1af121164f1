"""Agent frameworks with their default settings, against real models. They are in the `clients` extra."""

import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel

from runtime import Model
from tests.runtime.scripted import serving, user
from tests.runtime.server.wire import anthropic_client, openai_client

WEATHER_QUESTION, WEATHER_ANSWER = "What is the weather in Paris?", "It is 21 degrees in Paris."
CITY_QUESTION = "Describe Paris as JSON."


class City(BaseModel):
    """No small model writes these keys unless it is made to."""

    qx_continent: Literal["Europe", "Asia", "Africa"]
    qx_capital: bool


@pytest.fixture(autouse=True)
def _nothing_is_reported(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")


def library(name):
    return pytest.importorskip(name, reason=f'needs {name}: pip install -e ".[clients]"')


def greedily(bundle):
    """Serves a model whose own default is greedy, so that the clients need set nothing."""
    with Model.load(bundle, "cpu") as model:
        model.bundle.manifest.chat.sampling["temperature"] = model.bundle.manifest.chat.thinking_sampling[
            "temperature"
        ] = 0
        with serving(model) as url:
            yield url


@pytest.fixture(scope="module")
def tiny(tiny_bundle):
    yield from greedily(tiny_bundle)


@pytest.fixture(scope="module")
def smollm(make_bundle, smollm_checkpoint):
    yield from greedily(make_bundle(smollm_checkpoint, "rtn"))


@pytest.fixture
def get_weather():
    def get_weather(city: str) -> str:
        """Get the weather in a city"""
        get_weather.cities.append(city)
        return '{"celsius": 21}'

    get_weather.cities = []
    return get_weather


def test_openai_parses_an_object(smollm):
    client = openai_client(smollm)
    chat = client.chat.completions.parse(model="any", messages=[user(CITY_QUESTION)], response_format=City)
    assert isinstance(chat.choices[0].message.parsed, City)
    with client.responses.stream(model="any", input=CITY_QUESTION, text_format=City) as events:
        assert events.get_final_response().output_parsed == chat.choices[0].message.parsed


def test_anthropic_parses_an_object(smollm):
    options = {"model": "any", "max_tokens": 100, "messages": [user(CITY_QUESTION)]}
    assert isinstance(anthropic_client(smollm).messages.parse(**options, output_format=City).parsed_output, City)


@pytest.mark.parametrize("kind", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai_finishes_a_tool_loop_and_returns_an_object(tiny, get_weather, kind):
    agent = library("pydantic_ai").Agent
    provider = library("pydantic_ai.providers.openai").OpenAIProvider(base_url=tiny, api_key="none")
    model = getattr(library("pydantic_ai.models.openai"), kind)("any", provider=provider)

    async def run():
        return await agent(model, tools=[get_weather]).run(WEATHER_QUESTION), await agent(model, output_type=City).run(
            CITY_QUESTION
        )

    weather, city = asyncio.run(run())
    assert (weather.output, get_weather.cities) == (WEATHER_ANSWER, ["Paris"])
    assert isinstance(city.output, City)


def test_the_agents_sdk_finishes_a_tool_loop_and_returns_an_object(tiny, smollm, get_weather):
    agents = library("agents")

    def run(url, question, **options):
        provider = agents.OpenAIProvider(base_url=url, api_key="none")
        config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
        return asyncio.run(
            agents.Runner.run(agents.Agent("Guide", **options), question, run_config=config)
        ).final_output

    assert run(tiny, WEATHER_QUESTION, tools=[agents.function_tool(get_weather)]) == WEATHER_ANSWER
    assert get_weather.cities == ["Paris"]
    assert isinstance(run(smollm, CITY_QUESTION, output_type=City), City)


def test_langchain_finishes_a_tool_loop_and_returns_an_object(tiny, smollm, get_weather):
    chat = library("langchain_openai").ChatOpenAI
    tool = library("langchain_core.tools").tool(get_weather)
    model = chat(model="any", base_url=tiny, api_key="none").bind_tools([tool])
    messages = [
        user(WEATHER_QUESTION),
        calling := model.invoke(WEATHER_QUESTION),
        *map(tool.invoke, calling.tool_calls),
    ]
    assert (model.invoke(messages).content, get_weather.cities) == (WEATHER_ANSWER, ["Paris"])
    structured = chat(model="any", base_url=smollm, api_key="none").with_structured_output(City)
    assert isinstance(structured.invoke(CITY_QUESTION), City)
