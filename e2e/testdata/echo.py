"""Answers each WebSocket message with that message and the task's attempt, and pings ten times a second."""

import asyncio
import os

from tornado.web import Application
from tornado.websocket import WebSocketHandler


class Echo(WebSocketHandler):
    async def on_message(self, message):
        await self.write_message(f"{os.environ['GPUSHARE_ATTEMPT']} {message}")


async def main():
    app = Application([("/", Echo)], websocket_ping_interval=0.1, websocket_ping_timeout=0)
    app.listen(int(os.environ["GPUSHARE_PORT"]), "127.0.0.1")
    await asyncio.Event().wait()


asyncio.run(main())
