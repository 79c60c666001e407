/** Yields the data of each server-sent event in a response body. Comments, such as keep-alives, are skipped. */
export async function* readEvents(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  let data = [];
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (pending + piece.value).split(/\r?\n/);
    pending = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) {
        data.push(line.replace(/^data: ?/, ""));
      } else if (!line && data.length) {
        yield data.join("\n");
        data = [];
      }
    }
  }
}
