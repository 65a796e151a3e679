"""Print each chunk of a model's response as it arrives. The SDK is configured only by the pod's environment."""

import sys

MESSAGES = [{"role": "user", "content": "Say hello"}]

if sys.argv[1] == "openai":
    import openai

    for chunk in openai.OpenAI().chat.completions.create(model="any", messages=MESSAGES, stream=True):
        print(chunk.choices[0].delta.content, flush=True)
else:
    import anthropic

    with anthropic.Anthropic().messages.stream(model="any", max_tokens=9, messages=MESSAGES) as stream:
        for text in stream.text_stream:
            print(text, flush=True)
