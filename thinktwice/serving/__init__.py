"""An OpenAI-compatible HTTP endpoint for the methods and for saved programs.

`server` starts it, and `endpoint` has the routes. `chat_completions`, `responses_input` and
`responses_output` convert OpenAI's JSON, through `protocol`. A request is answered by a
registered method through `methods`, or by a user's module through `programs`.
"""
