#!/bin/sh
python3 -c "import framework; assert framework.waves(65) == 2 and framework.scale_version() >= 1"
