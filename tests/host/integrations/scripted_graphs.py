"""A scripted LangChain model, and an agent graph around it."""

import json
import os
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

USAGE = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}


class Script(BaseChatModel):
    """Makes one turn's calls in each response, and then says what it was told."""

    turns: list = []  # noqa: RUF012
    asked: Any = None
    between_words: Any = None
    model: str = "scripted"
    max_tokens: int = 100

    @property
    def _llm_type(self):
        return "script"

    def bind_tools(self, tools, **kwargs):
        return self.bind(tools=[convert_to_openai_tool(one) for one in tools], **kwargs)

    def reply(self, messages):
        self.asked.append(len(messages))
        turn = sum(message.type == "ai" for message in messages)
        if turn >= len(self.turns):
            return "told " + " ".join(m.content for m in messages if m.type == "tool"), []
        calls = self.turns[turn]
        return "", [{"name": n, "args": a, "id": os.urandom(4).hex()} for n, a in calls]

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        text, calls = self.reply(messages)
        message = AIMessage(text, tool_calls=calls, usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        text, calls = self.reply(messages)
        for word in text.split():
            yield ChatGenerationChunk(message=AIMessageChunk(word + " "))
            if self.between_words:
                assert self.between_words.wait(20)
        pieces = [{**c, "args": json.dumps(c["args"]), "index": i} for i, c in enumerate(calls)]
        last = AIMessageChunk("", tool_call_chunks=pieces, usage_metadata=USAGE)
        yield ChatGenerationChunk(message=last)


def script(*turns, **options):
    return Script(turns=list(turns), asked=[], **options)


def agent_graph(model, tools, way="async", *, handle_errors=False, retry=None):
    bound = model.bind_tools(tools)

    def think(state):
        return {"messages": [bound.invoke(state["messages"])]}

    async def athink(state):
        return {"messages": [await bound.ainvoke(state["messages"])]}

    builder = StateGraph(MessagesState)
    builder.add_node("think", think if way == "sync" else athink, retry_policy=retry)
    builder.add_node("tools", ToolNode(tools, handle_tool_errors=handle_errors), retry_policy=retry)
    builder.add_edge(START, "think").add_edge("tools", "think")
    return builder.add_conditional_edges("think", tools_condition).compile()
