"""As much of a wandb server as a run talks to, on loopback."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

API_KEY = "0" * 40


class WandbServer(ThreadingHTTPServer):
    """`fault` is None, "hang", "drop" (the connection), or the HTTP status of every answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = None
        self.num_faults = 0
        self.closing = threading.Event()
        self.bodies = []  # of every request
        self.run = None
        self.config = {}
        self.lines = []
        self.files = {}
        self.exit_code = None
        self.is_stopped = False  # by the button on the run's page
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if self.fault is None:
            super().handle_error(request, address)

    def stream(self, body):
        if chunk := body.get("files", {}).get("wandb-history.jsonl"):
            self.lines[chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]
        if body.get("complete"):
            self.exit_code = body["exitcode"]
        return {"stopped": self.is_stopped}

    def query(self, name, variables):
        if name == "UpsertBucket":
            self.config = json.loads(variables.get("config") or "null") or self.config
            project = {"id": "p", "name": variables.get("project"), "entity": {"id": "e", "name": "team"}}
            self.run = self.run or {"id": "r", "name": variables["name"], "displayName": "run", "project": project}
            return {"upsertBucket": {"bucket": self.run | {"historyLineCount": len(self.lines)}, "inserted": True}}
        if name == "RunResumeStatus" and self.run:
            status = dict(historyLineCount=len(self.lines), eventsLineCount=0, logLineCount=0, eventsTail="[]")
            status |= dict(historyTail=json.dumps(self.lines[-1:]), summaryMetrics="{}", wandbConfig='{"t": 1}')
            return {"model": {"bucket": self.run | status | {"config": json.dumps(self.config)}}}
        if name == "CreateRunFiles":
            files = [{"name": file, "uploadUrl": f"{self.url}/upload/{file}"} for file in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if name == "CreateArtifact":
            return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {}}}}
        if name == "ArtifactType":
            return {"project": None}
        if "Viewer" in name:
            return {"viewer": {"id": "u", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}
        return {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        server.bodies.append(body)
        if fault := server.fault:
            server.num_faults += 1
            if fault == "hang":
                server.closing.wait(120)
            elif fault != "drop":
                self.answer({"errors": [{"message": "refused"}]}, fault)
        elif self.path.startswith("/upload/"):
            server.files[unquote(self.path.removeprefix("/upload/"))] = body
            self.answer({})
        elif self.path.endswith("/file_stream"):
            self.answer(server.stream(json.loads(body)))
        elif self.path == "/graphql":
            request = json.loads(body)
            name = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])
            self.answer({"data": server.query(name[1] if name else "", request.get("variables") or {})})
        else:
            self.answer({}, 404)

    do_PUT = do_POST

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
