"""Recognises the lines of a program's log, which are not prompts."""

import re

_LEVEL = r"(?:DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL)"
_TIME = r"\d\d:\d\d:\d\d"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_STARTS = (
    rf"\[?{_LEVEL}\]?\s+\[?[\d/T -]*{_TIME}",  # vLLM
    rf"{_LEVEL}:(?:\s{{2,}}|[\w.]+:)",  # uvicorn, and Python's default
    rf"\[?\d{{4}}[-/]\d\d[-/]\d\d[ T]{_TIME}",  # SGLang, Docker and most others
    rf"[A-Z][a-z]{{2}} [ \d]\d {_TIME} ",  # syslog
    rf"\S+ \S+ \S+ \[\d\d/\w{{3}}/\d{{4}}:{_TIME}",  # a web server's access log
    r"time=\S+ level=",  # Ollama
)
# vLLM may put a process before the line, and Docker Compose a service.
_LOG_LINE = re.compile(rf"\s*(?:\(\S+ pid=\d+\)\s*|\S+\s+\|\s*)*(?:{'|'.join(_STARTS)})")
_NUM_CHARACTERS_READ = 200


def is_log_line(text: str) -> bool:
    return bool(_LOG_LINE.match(_COLOUR.sub("", text[:_NUM_CHARACTERS_READ])))


def is_log(lines: list[str]) -> bool:
    return 2 * sum(map(is_log_line, lines)) > len(lines)
