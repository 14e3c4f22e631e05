"""A page with one button, which answers with the task's attempt."""

import os

import gradio as gr
from starlette.middleware import Middleware


def tell_of_heartbeats(app):
    async def serve(scope, receive, send):
        if scope.get("path", "").startswith("/gradio_api/heartbeat/"):
            print("a tab holds its heartbeat")
        await app(scope, receive, send)

    return serve


with gr.Blocks(analytics_enabled=False) as page:
    gr.State()  # only a page with state opens a heartbeat
    answer = gr.Markdown("Nobody has asked")
    gr.Button("Ask").click(lambda: f"Answered by attempt {os.environ['GPUSHARE_ATTEMPT']}", outputs=answer)

page.launch(server_port=int(os.environ["GPUSHARE_PORT"]), app_kwargs={"middleware": [Middleware(tell_of_heartbeats)]})
