meshcomm_sources(
  SOURCES
    fork_guard.cc
    heartbeat.cc
    interfaces.cc
    join.cc
    launcher.cc
    launcher_line.cc
    linked_plane.cc
    meeting_guest.cc
    meeting_host.cc
    meeting_messages.cc
    member.cc
    slurm_lists.cc
    sockets.cc
    switchboard.cc
    ticket.cc
    torch_store.cc
    venue.cc
    wire.cc)
# GCC warns that its thread sanitizer ignores Asio's fences. The switchboard's own mutex does the ordering.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  set_source_files_properties(switchboard.cc TARGET_DIRECTORY meshcomm PROPERTIES COMPILE_OPTIONS -Wno-tsan)
endif()
