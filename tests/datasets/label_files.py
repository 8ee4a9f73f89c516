"""A clean label file for the images of the `scan` fixture, and what it means."""

CLEAN = "path,label,split\nimg/1.png,NA,train\nimg/2.png,None,train\n"
CLEAN += "img/3.png,007,test\nimg/4.png,café,val\n"
EXPECTED = {
    "img/1.png": ("NA", "train"),
    "img/2.png": ("None", "train"),
    "img/3.png": ("007", "test"),
    "img/4.png": ("café", "validation"),
}
