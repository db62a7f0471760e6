# The sections and entries of docs/gallery.md. `Entry` in gallery.py describes an entry's keys.
# A section's `defaults` apply to each of its entries.
- title: Object transforms
  text: >-
    These act on each cloud of a batch independently. Where the effect is small, the input is drawn
    in grey behind the result.
  defaults: {input: chair}
  entries:
    - call: pcaug.Scale(low=0.5, high=1.5)(chair)
      text: Scales each cloud by one random factor.
      values: [3, 1, 4]
    - call: pcaug.Shift(limit=0.4)(chair)
      text: Translates each cloud by a random vector.
      show_input: true
    - call: pcaug.ScaleAndShift()(chair)
      text: Scales each axis by its own factor, then translates the cloud.
      show_input: true
    - call: pcaug.RotateUp()(chair)
      text: Rotates each cloud about the up axis.
    - call: pcaug.SmallRotation(sigma=0.2, clip=0.4)(chair)
      text: Rotates each cloud by a small angle about each axis.
      show_input: true
    - call: pcaug.RandomRotation()(chair)
      text: Rotates each cloud uniformly over all 3D rotations.
    - call: pcaug.Jitter(sigma=0.04, clip=0.1)(chair)
      text: Adds Gaussian noise to every coordinate.
    - call: pcaug.PointWOLF()(chair)
      text: Blends random affine maps about a few anchor points.
    - call: pcaug.SinPoint(amplitude=0.8)(chair)
      text: Moves each coordinate by a random sine function of itself.
      values: [1, 3, 4]
    - call: pcaug.SmoothWarp()(chair)
      text: Stretches and compresses sections of the shape, and bends it slightly.
    - call: pcaug.RandomDeformation(matrix=0.25, drop=0)(chair)
      text: Applies a random matrix to each cloud, and a random displacement to each point.
    - call: pcaug.PointDropout()(chair)
      text: Replaces a random fraction of the points with copies of the first point.
    - call: pcaug.Occlusion()(chair)
      text: Removes the points that are most hidden from a random viewpoint.

- title: Composition
  defaults: {input: chair}
  entries:
    - call: pcaug.Compose([pcaug.PointWOLF(), pcaug.RotateUp()])(chair)
      text: Applies augmentations in order.
    - call: pcaug.RandomApply([pcaug.Jitter(0.06, 0.15)], p=0.5)(chair)
      text: Applies augmentations to each cloud with probability `p`.
    - call: pcaug.RandomChoice([pcaug.Jitter(0.06, 0.15), pcaug.RandomRotation()])(chair)
      text: Applies one of several augmentations to each cloud.

- title: Mixers
  text: >-
    A mixer combines each cloud with a partner from its batch, and mixes their labels in the same
    proportion. Here `weight` fixes the partner's proportion, which is normally random.
  defaults: {input: pair, parameter: weight, values: [0.25, 0.5, 0.75]}
  entries:
    - title: PointCutMix, random
      call: pcaug.PointCutMix("random", p=1)(pair, weight=weight).clouds
      text: Replaces random points with the points of the partner that they are matched to.
    - title: PointCutMix, knn
      call: pcaug.PointCutMix("knn", p=1)(pair, weight=weight).clouds
      text: Replaces the neighbourhood of a random point.
    - title: PointCutMix, saliency
      call: pcaug.PointCutMix("saliency", p=1)(pair, weight=weight, saliency=saliency).clouds
      text: Replaces the neighbourhood of a point with high saliency, here the points at the top.
    - call: pcaug.PointMixup()(pair, weight=weight).clouds
      text: Moves every point along a straight line towards its match.
    - call: pcaug.SageMix(sigma=0.7)(pair, weight=weight, saliency=saliency).clouds
      text: Interpolates with a weight for each point, which preserves a salient region of each cloud.
    - call: pcaug.RSMix(beta=8, p=1)(pair).clouds
      text: Replaces a ball with a ball of the partner, which keeps its shape.
      parameter: seed
      values: [0, 1, 2]

- title: Generators
  text: >-
    A generator learns its augmentation while a classifier trains. Here `train` trains a narrow one
    for 60 steps on the built-in shapes. A longer training on other data learns other deformations.
  defaults: {input: chair}
  entries:
    - call: train(pcaug.SymmetryGenerator())(chair)
      text: Warps the cloud, then applies a quarter turn or reflection that suits its shape and class.
    - call: train(pcaug.EdgeConvGenerator(k=10, drop=0, **narrow))(chair)
      text: Predicts a matrix and a displacement for each point from EdgeConv features.
      show_input: true
      values: [0]
    - call: train(pcaug.PointAugmentGenerator(drop=0, **narrow))(chair)
      text: Predicts a matrix and a displacement for each point from point-wise features.
      show_input: true
      values: [0]
    - call: train(pcaug.AdaptPointGenerator(width=8, k=12))(points)
      text: Predicts the parameters of a PointWOLF deformation, and a mask that removes points.
      input: points

- title: Corruptions
  text: >-
    Corruptions measure [robustness](robustness.md), at levels from 1 to 5. Added points are black.
  defaults: {input: chair, parameter: level, values: [1, 3, 5]}
  entries:
    - title: scale
      call: pcaug.corrupt(chair, "scale", level)
      text: Scales each axis by its own factor, then restores the cloud's radius.
      show_input: true
    - title: jitter
      call: pcaug.corrupt(chair, "jitter", level)
      text: Adds Gaussian noise to every coordinate.
    - title: rotate
      call: pcaug.corrupt(chair, "rotate", level)
      text: Rotates the cloud by up to 6 degrees per level about each axis.
      show_input: true
    - title: drop_global
      call: pcaug.corrupt(chair, "drop_global", level)
      text: Removes random points.
    - title: drop_local
      call: pcaug.corrupt(chair, "drop_local", level)
      text: Removes clusters of neighbouring points.
    - title: add_global
      call: pcaug.corrupt(chair, "add_global", level)
      text: Adds points throughout the cloud's bounding ball.
    - title: add_local
      call: pcaug.corrupt(chair, "add_local", level)
      text: Adds clusters of points near the surface.
    - call: pcaug.drop_salient_points(classifier, points, labels, count, step=50)
      input: points
      text: Removes the points on which a trained classifier depends most.
      parameter: count
      values: [200, 400, 800]

- title: Scene geometry
  text: >-
    [Scene transforms](scenes.md) take large clouds of unequal sizes. The tile is 45 m wide.
  defaults: {input: scene}
  entries:
    - call: pcaug.Centre(reference="minimum")(scene)
      text: Moves a reference point to the origin, here the lowest corner of the bounding box.
      show_input: true
      values: [0]
    - call: pcaug.RandomAxisRotation()(scene)
      text: Rotates each cloud about one axis, by default the up axis.
      values: [1, 2, 3]
    - call: pcaug.RandomFlip()(scene)
      text: Reflects each horizontal axis with probability `p`.
      values: [0, 1, 3]
    - call: pcaug.ElasticDistortion(spacings=[5], magnitudes=[15], p=1)(scene)
      text: Displaces the points by a smooth random field.

- title: Scene point selection
  defaults: {input: scene}
  entries:
    - call: pcaug.GridSample(grid_size)(scene)
      text: Keeps one point in each occupied cell of a grid.
      parameter: grid_size
      values: [0.7, 1.2, 2]
    - call: pcaug.SphereCrop(max_points=4000)(scene)
      text: Keeps the points that are nearest to a random point.
      show_input: true
    - call: pcaug.BlockCrop(size=20)(scene)
      text: Keeps a vertical square column about a random point.
      show_input: true
    - call: pcaug.BoxCrop(low=(-15, -20, -20), high=(15, 5, 20))(scene)
      text: Keeps the points inside a fixed box.
      show_input: true
      values: [0]
    - call: pcaug.RandomDropout(fraction)(scene)
      text: Removes a fixed fraction of the points, chosen at random.
      parameter: fraction
      values: [0.5, 0.75, 0.9]
    - call: pcaug.ShufflePoints()(scene)
      text: Permutes the points, which are coloured here by their index.
      colour: index
      values: [0]

- title: Colours, intensities and normals
  text: >-
    Geometric transforms also update [normals](augmentation.md#normals), which the last two pictures
    show as colours.
  defaults: {input: scene}
  entries:
    - call: pcaug.ChromaticAutoContrast(blend, p=1)(scene)
      text: Stretches each colour channel to the full range, and blends that with the original.
      parameter: blend
      values: [0.3, 0.6, 1]
    - call: pcaug.ChromaticTranslation(ratio=0.25, p=1)(scene)
      text: Adds one random offset to each colour channel of a cloud.
    - call: pcaug.ChromaticJitter(sigma, p=1)(scene)
      text: Adds Gaussian noise to the colour of each point.
      parameter: sigma
      values: [0.15, 0.4]
    - call: pcaug.HueSaturationTranslation()(scene)
      text: Shifts the hue and scales the saturation of each cloud.
    - call: pcaug.RandomColourJitter(0.6, 0.6, 0.6, p=1)(scene)
      text: Scales the brightness, contrast and saturation of each cloud.
    - call: pcaug.RandomGrayscale(p=1)(scene)
      text: Replaces each colour with its grey level.
      values: [0]
    - call: pcaug.NormaliseColour(max_value=2)(scene)
      text: Divides colours by `max_value`, which is 255 by default, to convert 8-bit colours.
      values: [0]
    - call: pcaug.IntensityJitter(low=0.4, high=1.6)(scene)
      text: Multiplies the intensities of each cloud by a random gain.
      colour: intensity
    - call: pcaug.AttributeDropout("normal", fraction, p=1)(chair)
      text: Sets the colours, intensities or normals of some points to zero.
      input: chair
      colour: normal
      parameter: fraction
      values: [0.5, 1]
    - title: RandomRotation, with normals
      call: pcaug.RandomRotation()(chair)
      text: Rotates the normals together with the points.
      input: chair
      colour: normal

- title: Scene mixers
  text: >-
    These combine two scenes, whose points keep their own labels. The pictures look down on the scenes.
  defaults: {input: scenes}
  entries:
    - call: pcaug.Mix3D(p=1)(scenes)
      text: Concatenates two scenes, so that their objects overlap.
      values: [0]
    - call: pcaug.PolarMix(classes=[1], swap_p=1)(scenes)
      text: Swaps half of a sweep with the partner's, and pastes rotated copies of its cars (class 1).
    - call: pcaug.LaserMix(inclination_degrees=(-60, -15))(scenes)
      text: Takes bands of inclination, as seen from the sensor, alternately from two sweeps.
