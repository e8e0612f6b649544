add_library(edgeattn_bridge MODULE bridge.c)
install(TARGETS edgeattn_bridge LIBRARY DESTINATION edgeattn/runtime)
