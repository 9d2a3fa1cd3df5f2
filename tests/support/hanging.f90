! An MPI model that hangs: hanging HOW RANK.
! That rank waits for a "message" or in a "read", and the others in MPI_Allreduce.
module dyn
contains
  subroutine dynamics()
    include "mpif.h"
    integer :: one, total, error
    call MPI_Allreduce(one, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error) ! dynamics
  end subroutine dynamics

  subroutine exchange()
    include "mpif.h"
    integer :: value, error
    call MPI_Recv(value, 1, MPI_INTEGER, 0, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error) ! exchange
  end subroutine exchange

  subroutine read_forcing()
    integer :: value
    open (10, file="fifo", action="readwrite")
    read (10, *) value ! read_forcing
  end subroutine read_forcing
end module dyn

program hanging
  use dyn
  include "mpif.h"
  character(16) :: how, text
  integer :: rank, chosen, error

  call get_command_argument(1, how)
  call get_command_argument(2, text)
  read (text, *) chosen
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  print "(a,i0)", "rank ", rank
  flush (6)
  if (rank == chosen .and. how == "message") call exchange()
  if (rank == chosen .and. how == "read") call read_forcing()
  call dynamics()
  call MPI_Finalize(error)
end program hanging
