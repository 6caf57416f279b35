"""An HTTP service on this machine alone: python service.py fcn8s.onnx [PORT]

curl --data-binary @street.jpg http://127.0.0.1:8000 -o mask.png
"""

import io
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from fcnkit import InputError, Segmenter

MAX_BYTES = 32 << 20
Image.MAX_IMAGE_PIXELS = 25_000_000  # Pillow refuses twice this from the header


class Handler(BaseHTTPRequestHandler):
    timeout = 30

    def do_POST(self):
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_BYTES:
            return self.send_error(413, explain=f"send an image of up to {MAX_BYTES} bytes")
        try:
            result = segment(self.rfile.read(int(length)))  # one Segmenter serves all threads
        except InputError as error:
            return self.send_error(400, explain=str(error))
        png = io.BytesIO()
        Image.fromarray(result.mask).save(png, "PNG")
        self.send_response(200)
        self.send_header("Content-Type", "image/png")
        self.send_header("Content-Length", str(png.tell()))
        self.end_headers()
        return self.wfile.write(png.getvalue())


model, port, *_ = *sys.argv[1:], "8000"
with Segmenter(model) as segment, ThreadingHTTPServer(("127.0.0.1", int(port)), Handler) as server:
    print(f"listening on port {server.server_port}", flush=True)
    server.serve_forever()
