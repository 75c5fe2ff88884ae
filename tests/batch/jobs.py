"""A batch job's files and its command."""

import json


class Job:
    def __init__(self, command, model, folder):
        self.command, self.model = command, model
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        encoded = [one if isinstance(one, bytes) else json.dumps(one, ensure_ascii=False).encode() for one in lines]
        self.input.write_bytes(b"\n".join(encoded) + b"\n")
        return self

    @property
    def words(self):
        return ["run-batch", str(self.model), "--input-file", str(self.input), "--output-file", str(self.output)]

    def run(self, *flags):
        return self.command(*self.words, *flags)

    @property
    def rows(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    @property
    def results(self):
        bodies = [(row["custom_id"], row["response"]["body"]) for row in self.rows]
        return [(name, body.get("choices"), body.get("error")) for name, body in bodies]

    def assert_refused(self, cause, *flags):
        before = self.output.read_bytes()
        result = self.run(*flags)
        assert result.status == 2 and cause in result.err and self.output.read_bytes() == before
