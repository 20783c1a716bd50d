"""Plays the chat application: fills its tables with this machine's documentation, and searches them.

It needs `psql`, the three TIDEMARK_* connections with an empty PostgreSQL database, and `tidemark` on
PATH or in TIDEMARK_BIN. `./dev demo` provides all of these.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DIMENSIONS = 384
PASSAGES = 600
KINDS = ["message", "conversation", "shared-link"]
OWNERS = [("acme", "ann"), ("acme", "bob"), ("__BASE__", "ann")]
KEY = "tenant_id, user_id, kind, record_id"

Embedder = Callable[[list[str]], list[list[float]]]


def passages() -> list[tuple[str, str]]:
    """Paragraphs of prose, each with the name of the text that it is from."""
    files = sorted(Path("/usr/share/common-licenses").glob("[AG]*.?"))
    files += sorted(Path("/usr/share/doc").glob("*/README*"))
    found: dict[str, str] = {}
    for file in files:
        if file.is_file() and file.suffix != ".gz":
            title = file.parent.name if file.name.startswith("README") else file.name
            texts = (" ".join(part.split()) for part in file.read_text(errors="replace").split("\n\n"))
            prose = [text for text in texts if re.fullmatch(r"[A-Z][\w ,.;:'\"()-]{150,700}\.", text)]
            found |= dict.fromkeys(prose[:20], title)
    if len(found) < 10:
        sys.exit("error: this machine has too little documentation under /usr/share to search")
    return [(title, text) for text, title in found.items()][:PASSAGES]


def hashed_words(texts: list[str]) -> list[list[float]]:
    """Needs no model, and knows no meaning: texts are near when they share words."""
    vectors = []
    for text in texts:
        vector = [0.0] * DIMENSIONS
        for word in re.findall(r"\w+", text.lower()):
            vector[zlib.crc32(word.encode()) % DIMENSIONS] += math.log(len(word))
        vectors.append(vector)
    return vectors


def load_model() -> Embedder:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        sys.exit("error: --meaning needs `pip install sentence-transformers` for the python3 on PATH")
    model = SentenceTransformer(MODEL)
    return lambda texts: model.encode(texts).tolist()


def sql(script: str) -> str:
    """Runs it as one transaction."""
    command = ["psql", os.environ["TIDEMARK_POSTGRES_URL"], "-XAtq1", "-v", "ON_ERROR_STOP=1", "-f", "-"]
    return subprocess.run(command, input=script, text=True, check=True, stdout=subprocess.PIPE).stdout


def literal(value: Any) -> str:
    return "'" + json.dumps(value).replace("'", "''") + "'"


def write(statement: str, op: str = "upsert") -> None:
    """The application's one duty: every change to a document is queued in the same transaction."""
    sql(f"""WITH changed AS ({statement} RETURNING {KEY}, projection_version)
            INSERT INTO outbox ({KEY}, projection_version, op) SELECT *, '{op}' FROM changed""")


def embed_what_is_stale(embed: Embedder, space: str) -> None:
    """The embedding worker. It stores the hash of the text that it read, which may be old by then."""
    rows = json.loads(sql("SELECT json_agg(d) FROM searchable_documents d WHERE embedding IS NULL"))
    texts = sorted({row["body"] for row in rows})
    vectors = dict(zip(texts, embed(texts), strict=True))
    done = [row | {"space": space, "embedding": vectors[row["body"]]} for row in rows]
    sql(f"""WITH stored AS (
                INSERT INTO embeddings
                SELECT * FROM json_populate_recordset(NULL::embeddings, {literal(done)})
                ON CONFLICT ({KEY}, space) DO UPDATE
                SET embedding = excluded.embedding, embedding_input_hash = excluded.embedding_input_hash
                RETURNING {KEY})
            INSERT INTO outbox ({KEY}, projection_version, op)
            SELECT {KEY}, projection_version, 'upsert' FROM stored JOIN documents USING ({KEY})""")


def command(*arguments: str) -> list[str]:
    return [os.environ.get("TIDEMARK_BIN", "tidemark"), *arguments]


def tidemark(*arguments: str) -> str:
    return subprocess.run(command(*arguments), text=True, check=True, stdout=subprocess.PIPE).stdout


def search(title: str, user: str, *arguments: str) -> Any:
    scope = ["--scope", "tenant_id=acme", f"user_id={user}"]
    answer = json.loads(tidemark("search", "documents", *scope, "--limit", "3", "--json", *arguments))
    print(f"{title}: {len(answer['hits'])} hits at {answer['watermark']}, withheld {answer['dropped']}")
    for hit in answer["hits"]:
        expect((hit["key"]["tenant_id"], hit["key"]["user_id"]) == ("acme", user), "a hit is in its scope")
        print(f"  {hit['score']:.3f}  {hit['key']['record_id']:>4}  {hit['row']['body'][:90]}")
    return answer


def records(answer: Any) -> list[str]:
    return [hit["key"]["record_id"] for hit in answer["hits"]]


def expect(holds: bool, promise: str) -> None:
    if not holds:
        sys.exit(f"error: it is not true that {promise}")


def tell_story(embed: Embedder, space: str, prose: list[tuple[str, str]]) -> None:
    rows = [
        {"tenant_id": tenant, "user_id": user, "kind": KINDS[n % 3], "record_id": f"r{n}"}
        | {"title": title, "body": body}
        for tenant, user in OWNERS
        for n, (title, body) in enumerate(prose)
    ]
    write(f"""INSERT INTO documents ({KEY}, title, body)
              SELECT {KEY}, title, body FROM json_populate_recordset(NULL::documents, {literal(rows)})""")
    embed_what_is_stale(embed, space)
    pin = tidemark("wait", "--timeout", "5m").strip()
    print(f"Three users each have the same {len(prose)} paragraphs, served at watermark {pin}.\n")

    phrase = " ".join(prose[len(prose) // 2][1].replace('"', "\n").splitlines()[0].split()[:5])
    text = ["--text", f'"{phrase}"']
    found = search(f"Ann searches for {text[1]}", "ann", *text)
    expect(bool(found["hits"]), "a phrase finds its paragraph")
    vector = ["--vector", json.dumps(embed([phrase])[0]), "--space", space]
    search("The same with its vector, fused", "ann", *text, *vector)
    if space == MODEL:
        question = "who pays when this breaks my laptop"
        literally = search(f"By text, {question!r}", "ann", "--text", question)
        meant = search("By meaning", "ann", "--vector", json.dumps(embed([question])[0]))
        expect(not literally["hits"] and bool(meant["hits"]), "only the vector arm finds it")

    record = records(found)[0]
    which = f"WHERE (tenant_id, user_id, record_id) = ('acme', 'ann', '{record}')"
    write(f"UPDATE documents SET body = 'Rewritten.', projection_version = 2 {which}")
    tidemark("wait")
    print(f"\nAnn rewrites {record}.")
    expect(record not in records(search("Now", "ann", *text)), "the old text is gone")
    expect(search("At the pin", "ann", *text, "--at", pin)["hits"] == found["hits"], "a pin holds")

    write(f"UPDATE documents SET deleted_at = now(), projection_version = 3 {which}", "tombstone")
    print(f"\nAnn deletes {record}.")
    expect(search("At the pin", "ann", *text, "--at", pin)["dropped"] == {"deleted": 1}, "it is withheld")
    expect(record in records(search("Bob, now", "bob", *text)), "Bob still has his own")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--meaning", action="store_true", help=f"download {MODEL}, and embed with it")
    embed, space = (load_model(), MODEL) if parser.parse_args().meaning else (hashed_words, "hashed-words")
    prose = passages()
    sql((HERE / "schema.sql").read_text().replace("hashed-words", space))
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        config.write((HERE / "tidemark.toml").read_text().replace("hashed-words", space))
        config.flush()
        os.environ |= {"TIDEMARK_CONFIG": config.name, "TIDEMARK_LISTEN": "127.0.0.1:0"}
        os.environ["TIDEMARK_LOG"] = "error"
        tidemark("init")
        with subprocess.Popen(command("run", "--no-reconcile")) as pipeline:
            try:
                tell_story(embed, space, prose)
            finally:
                pipeline.terminate()


if __name__ == "__main__":
    main()
