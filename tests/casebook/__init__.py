"""Jobs with one cause planted, and healthy ones, against which `collector why` is scored."""
