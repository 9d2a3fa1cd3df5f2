! One part of a coupled model: checkpoint NAME SECONDS. SIGUSR1 and SIGTERM each make it write a restart file, which takes
! so many seconds. After SIGTERM it ends. The file holds how many of each signal the rank has had.
module requests
  integer, volatile :: warnings = 0, endings = 0
contains
  subroutine warned()
    warnings = warnings + 1
  end subroutine
  subroutine ended()
    endings = endings + 1
  end subroutine
end module requests

program checkpoint
  use requests
  implicit none
  include "mpif.h"
  character(32) :: name, text, path
  integer :: rank, seconds, saved = 0, unit, error, second
  logical :: is_last

  call get_command_argument(1, name)
  call get_command_argument(2, text)
  read (text, *) seconds
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call signal(10, warned)
  call signal(15, ended)
  write (path, "(a,a,i0)") trim(name), ".", rank
  open (newunit=unit, file=trim(path) // ".up")
  close (unit)
  do
    call sleep(1)
    if (warnings + endings == saved) cycle
    saved = warnings + endings
    is_last = endings > 0
    do second = 1, merge(seconds, 0, is_last)
      call sleep(1)
    end do
    open (newunit=unit, file=trim(path) // ".restart")
    write (unit, "(i0,1x,i0)") warnings, endings
    close (unit)
    if (is_last) exit
  end do
  call MPI_Finalize(error)
end program checkpoint
