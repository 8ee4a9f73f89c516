# shardline run mnist/ --config examples/mnist.yaml
#
# mnist/ holds train/ and test/, each with a folder of PNG files per digit.
# Two CPU cores are enough. Expect at least 99.0% of the 10,000 test images.
data:
  image_size: 28
model:
  name: convnet
train:
  augment: none
  epochs: 5
  batch_size: 200
