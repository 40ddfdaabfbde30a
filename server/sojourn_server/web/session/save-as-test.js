// Downloads a session as a recording, for `sojourn replay`.

import { readBytes } from "../api/connect.js";
import { html } from "../html.js";
import { DialogButton } from "../parts/basics.js";
import { Code } from "../parts/code.js";
import { download } from "../parts/files.js";

export function SaveAsTest({ session }) {
  // The name goes into a command that the viewer will paste.
  const file = `${session.id.replace(/^\W|[^\w.-]/g, "_")}.sojourn`;
  const save = async () =>
    download(await readBytes("ExportSession", { sessionId: session.id }), file);
  const test = `from sojourn_server.testing import replay

def test_recording():
    replay("${file}", config="sojourn.toml")`;
  return html`<${DialogButton} label="Save as a test" title="Save as a test" confirm="Download"
    action=${save}>
    <p>A replay asks the models again under your present config, and runs no tool.</p>
    <${Code} label="From a shell" text="sojourn replay ${file}" />
    <${Code} label="In pytest" text=${test} />
    <p class="muted">
      The file holds the whole conversation, and those of its children.
      ${session.status === "SESSION_STATUS_PAUSED" && " To save it pauses them too."}
    </p>
  <//>`;
}
