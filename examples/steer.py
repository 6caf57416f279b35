"""From a camera's masks to a decision: python steer.py MODEL SOURCE GROUND OBSTACLE...

SOURCE is a camera's number or a video. GROUND is the class to drive on, such as road.
"""

import sys

import cv2

from fcnkit import Segmenter

NEAR = 0.6  # of the frame's height: what reaches below this line is close
LANE = 1 / 3, 2 / 3  # of its width: the vehicle's own path
LEAST_AREA = 0.002  # of the frame: a smaller region is noise


def decide(result, ground, obstacles):
    """Stop for an obstacle in the path, or with no ground ahead; else head for the ground."""
    height, width = result.mask.shape
    lane_left, lane_right = (width * share for share in LANE)
    regions = result.regions(min_area=LEAST_AREA * height * width)  # largest first
    close = [region for region in regions if region.box[3] > NEAR * height]
    for region in close:
        left, _, right, _ = region.box
        if region.name in obstacles and right > lane_left and left < lane_right:
            return f"stop: {region.name}"
    for region in close:
        if region.name == ground:
            x, _ = region.centroid
            return "left" if x < lane_left else "right" if x > lane_right else "ahead"
    return f"stop: no {ground}"


def frames(camera):
    while (frame := camera.read()[1]) is not None:
        yield frame


if __name__ == "__main__":
    model, source, ground, *obstacles = sys.argv[1:]
    camera = cv2.VideoCapture(int(source) if source.isdecimal() else source)
    if not camera.isOpened():
        sys.exit("cannot open the camera or video")
    with Segmenter(model, channels="bgr") as segment:
        # An obstacle whose name is misspelt would never be seen.
        if not {ground, *obstacles} <= set(segment.spec.classes):
            sys.exit(f"the model's classes are {', '.join(segment.spec.classes)}")
        for result in segment.stream(frames(camera), drop_stale=source.isdecimal()):
            print(result.index, decide(result, ground, obstacles))
    camera.release()
