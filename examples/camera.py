"""An OpenCV camera loop: python camera.py fcn8s.onnx [CAMERA or VIDEO] [--no-window]"""

import sys

import cv2

from fcnkit import Segmenter

model, source, *_ = *(word for word in sys.argv[1:] if word != "--no-window"), "0"
camera = cv2.VideoCapture(int(source) if source.isdecimal() else source)
if not camera.isOpened():
    sys.exit("cannot open the camera or video")  # not its name: a URL may hold a password


def frames():
    got, frame = camera.read()
    while got:
        yield frame
        got, frame = camera.read(frame)  # reusing the buffer is safe


with Segmenter(model, channels="bgr") as segment:
    # A camera does not wait, so take its newest frame each time; a file does.
    for result in segment.stream(frames(), drop_stale=source.isdecimal()):
        print(result.index, max(result.areas, key=result.areas.get))
        if "--no-window" not in sys.argv:
            cv2.imshow("fcnkit (q quits)", cv2.cvtColor(result.overlay(), cv2.COLOR_RGB2BGR))
            if cv2.waitKey(1) == ord("q"):
                break
camera.release()
