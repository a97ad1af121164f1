// The server, as any client sees it. The key stays in this tab.

let login;

function askForKey() {
  const dialog = document.getElementById("login");
  const key = document.getElementById("key");
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true })).then(() => {
    sessionStorage.setItem("key", key.value);
    key.value = "";
    login = undefined;
  });
}

async function request(path, body, signal) {
  // A header holds bytes, and the server compares those of UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem("key") ?? ""));
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "x-api-key": key, "content-type": "application/json" },
    body: body && JSON.stringify(body, (_, value) => value?.toWellFormed?.() ?? value),
    signal,
  });
  if (response.status === 401) {
    await (login ??= askForKey());
    return request(path, body, signal);
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

export async function call(path, body) {
  return (await request(path, body)).json();
}

/** Yields the chunks of a chat completion. */
export async function* complete(body, signal) {
  const streaming = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await request("/v1/chat/completions", streaming, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
