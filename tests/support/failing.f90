! An MPI model in which one rank ends in a way of Fortran's: failing HOW RANK OTHERS.
! The others "sleep", or "talk" to that rank. With RANK -1 every rank ends that way.
program failing
  implicit none
  include "mpif.h"
  character(16) :: how, text, others
  integer :: rank, ranks, chosen, error

  call get_command_argument(1, how)
  call get_command_argument(2, text)
  call get_command_argument(3, others)
  read (text, *) chosen
  if (how == "before_init") stop
  if (how == "no_namelist") stop "cannot read the namelist"
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  print "(a,i0,a,i0)", "rank ", rank, " of ", ranks
  flush (6)
  call MPI_Barrier(MPI_COMM_WORLD, error)
  if (how == "healthy") then
    call MPI_Finalize(error)
    if (rank == chosen) then
      call sleep(7)
      print "(a)", "worked on"
    end if
    stop
  end if
  if (how == "unfinalized") then
    if (rank == chosen) call sleep(2)
    if (rank == chosen) print "(a)", "worked on"
    stop
  end if
  if (rank == chosen .or. chosen == -1) then
    if (how == "stop") stop
    if (how == "stop_text") stop "CFL violated"
    if (how == "error_stop") error stop "CFL violated"
    if (how == "abort0") call MPI_Abort(MPI_COMM_WORLD, 0, error)
    if (how == "abort256") call MPI_Abort(MPI_COMM_WORLD, 256, error)
  else if (others == "talk") then
    call MPI_Barrier(MPI_COMM_WORLD, error)
  end if
  call sleep(600)
  call MPI_Finalize(error)
end program failing
