add_library(edgeattn_bridge MODULE bridge.c custom_op.c)
install(TARGETS edgeattn_bridge LIBRARY DESTINATION edgeattn/ort)
