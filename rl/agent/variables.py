"""The environment variables that lead an agent's calls to its own episode, and nowhere else."""

from collections.abc import Mapping

from lockstep.rl.agent.task import MODEL

LOOPBACK = "127.0.0.1"
NOWHERE = f"http://{LOOPBACK}:0/v1"  # nothing can listen there
UNUSABLE = f"http://{LOOPBACK}:a-library-read-this-on-import-so-run-the-agent-as-a-command/v1"
HIDDEN = ("OPENAI_", "AZURE_OPENAI_", "LOCKSTEP_API_KEY")  # by the start of their names


def shared_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the environment that all episodes start from.

    It has no key and no valid URL, so a library that makes its client on import fails there, and each episode imports
    it for itself. One that only keeps the URL fails in its first call, with an error that quotes it.
    """
    variables = {name: value for name, value in inherited.items() if not name.startswith(HIDDEN)}
    hosts = inherited.get("no_proxy") or inherited.get("NO_PROXY") or ""
    unproxied = hosts if hosts == "*" else ",".join(filter(None, [hosts, LOOPBACK]))
    return {
        "PYTHONHASHSEED": "0",  # the order of a set must not change a prompt from run to run
        **variables,
        "no_proxy": unproxied,
        "NO_PROXY": unproxied,
        "OPENAI_BASE_URL": UNUSABLE,
        "OPENAI_API_BASE": UNUSABLE,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # OpenAI's Agents SDK would post each episode, with its key, to OpenAI
    }


def episode_variables(base_url: str, api_key: str) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,
        "OPENAI_API_KEY": api_key,
        "OPENAI_MODEL": MODEL,
        "OPENAI_MODEL_NAME": MODEL,
    }
