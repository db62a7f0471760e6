# Each method's preset has its paper's batch size and epochs under `with: paper`.
{}
